"""A method that is nothing like DINOv2: it has labels, one view, a buffer, and no second network."""

import pytest
import torch
import torch.nn.functional as F
from helpers import metrics, on_ranks, saved_tensors, tiny_config, train_here

from dinov2_win import load_backbone
from dinov2_win.data.loading.loader import Loader
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.data.transforms.views import BatchSpec, dinov2_views
from dinov2_win.distributed.context import DistContext
from dinov2_win.methods import METHODS
from dinov2_win.methods.base import Method
from dinov2_win.methods.encoders import Encoder
from dinov2_win.models.layers import Linear
from dinov2_win.parallel.planner.plan import Plan
from dinov2_win.training import train_state
from dinov2_win.training.train_step import TrainStep


class Classifier(Encoder):
    def __init__(self, arch, classes):
        super().__init__(arch)
        self.heads_in_a_list = torch.nn.ModuleList([Linear(arch.embed_dim, classes)])
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.register_buffer("counter", torch.full((), 100.0))

    def forward(self, crops):
        (tokens,) = self.backbone.encode(crops)
        return self.scale * self.heads_in_a_list[0](tokens[:, 0])


class Supervised(Method):
    @classmethod
    def batch_spec(cls, config):
        return BatchSpec([dinov2_views(config)[:1]], has_labels=True)

    def build_student(self):
        return Classifier(self.config.architecture, len(self.context.record["classes"]))

    def loss(self, batch, targets):
        return F.cross_entropy(self.student(batch.crops), batch.labels), {}

    def after_step(self, targets, step):
        self.student.module.counter += 1


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(METHODS, "supervised", Supervised)


def test_it_learns_its_labels_and_resumes_with_its_buffer(photos):
    settings = ("train.method=supervised", "--steps", 30, "train.batch_size_per_gpu=12", "augment.grayscale=0")
    train_here(photos, "run", *settings, "--stop-at", 5)
    train_here(photos, "run", *settings)

    losses = [row["total_loss"] for row in metrics("run")]
    assert max(losses[-3:]) < losses[0] / 2
    saved = saved_tensors("run")
    assert saved["student.counter"] == 130
    assert load_backbone("run").norm.weight.equal(saved["student.backbone.norm.weight"])


def losses_under(dist_ctx, photos, strategy):
    METHODS["supervised"] = Supervised
    config = tiny_config("train.method=supervised", "train.global_batch_size=8")
    train_step = TrainStep(dist_ctx, config, Plan(strategy=strategy), {"classes": ["blue", "green", "red"]})
    train_state.initialize(train_step)
    own = range(dist_ctx.rank, 2, dist_ctx.size)
    spec = Supervised.batch_spec(config)
    with Loader(open_dataset(str(photos)), config, dist_ctx.device, torch.float32, 0, spec=spec) as loader:
        return [train_step(list(loader.stream([step], own)))["total_loss"] for step in range(4)]


def test_sharding_each_of_its_heads_changes_nothing(photos):
    expected = losses_under(DistContext(), photos, "ddp")
    assert on_ranks(losses_under, 2, photos, "fsdp_full")[0] == pytest.approx(expected, abs=1e-4)


def test_it_refuses_a_teacher(photos, finished_run):
    assert "--teacher" in train_here(photos, "run", "train.method=supervised", "--teacher", finished_run, status=2)
