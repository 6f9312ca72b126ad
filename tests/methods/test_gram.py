"""Gram anchoring against its formula, and DINOv3 models in whole runs."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dinov3_models import save_small
from helpers import assert_identical, command_here, losses, metrics, tiny_config, train_here, train_on_ranks
from stages import first_step, next_micro_batches
from transformers import AutoModel

from dinov2_win import load_backbone
from dinov2_win.errors import UserError
from dinov2_win.methods import method_class
from dinov2_win.storage.reading import read_weights

IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def dinov3(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("dinov3"))


def test_the_term_is_the_mean_squared_difference_of_the_patches_cosines(photos, finished_run, dinov3):
    """The anchor is of another family, with patches of twice the student's side."""

    def step(*settings):
        train_step = first_step(f"student.pretrained_weights={finished_run}", "student.drop_path_rate=0", *settings)
        (micro_batch,) = next_micro_batches(train_step, photos)
        losses = train_step.forward_backward(train_step.regroup([micro_batch])).losses
        return micro_batch, losses, train_step.method.student.trained_params["backbone.blocks.0.mlp.fc1.weight"].grad

    _, plain_losses, plain_gradient = step()
    batch, losses, gradient = step("gram.loss_weight=30", f"gram.teacher={dinov3}")

    student = load_backbone(finished_run)
    x = student.encode(batch.crops[:1], torch.from_numpy(batch.patch_masks))[0][:, student.first_patch :]
    enlarged = F.interpolate(batch.crops[0], 32, mode="bicubic", antialias=True)
    y = load_backbone(dinov3).patch_features(enlarged).flatten(1, 2).detach()
    of_x, of_y = (F.cosine_similarity(own[:, :, None], own[:, None], dim=-1) for own in (x, y))
    expected = (of_x - of_y).square().mean()
    expected.backward()
    torch.testing.assert_close(losses["gram_loss"], expected.detach())
    torch.testing.assert_close(losses["total_loss"], plain_losses["total_loss"] + 30 * expected.detach())
    expected_gradient = plain_gradient + 30 * student.blocks[0].mlp.fc1.weight.grad
    torch.testing.assert_close(gradient, expected_gradient, atol=1e-5, rtol=1e-3)


def test_an_anchored_dinov3_is_the_same_on_two_sharded_ranks_resumes_and_loads_in_transformers(photos, dinov3):
    settings = ("--init", dinov3, "gram.loss_weight=1", "train.global_batch_size=8", "evaluation.knn_every=0")
    train_here(photos, "whole", *settings)
    train_here(photos, "resumed", *settings, "--stop-at", 3)
    train_here(photos, "resumed", *settings)
    assert_identical("resumed", "whole")
    train_on_ranks(photos, "sharded", *settings, "--nproc", 2, "parallel.strategy=fsdp", "train.images_per_forward=3")
    np.testing.assert_allclose(losses("sharded"), losses("whole"), atol=1e-3)
    start, whole, sharded = (
        torch.cat([own.flatten() for _, own in sorted(read_weights(str(name)).tensors.items())])
        for name in (dinov3, "whole", "sharded")
    )
    assert (sharded - whole).norm() < 0.01 * (whole - start).norm()
    assert metrics("whole")[-1]["gram_loss"] > 0

    queries, keys, _ = read_weights("sharded").tensors["blocks.0.attn.qkv.bias"].chunk(3)
    assert not keys.any()
    assert not queries.equal(read_weights(str(dinov3)).tensors["blocks.0.attn.qkv.bias"][:32])
    command_here("export", "--weights", "sharded", "--format", "hf", "--output-dir", "hf")
    torch.testing.assert_close(
        AutoModel.from_pretrained("hf")(IMAGES).pooler_output, load_backbone("whole")(IMAGES), atol=1e-3, rtol=0
    )


def test_the_license_travels_from_a_teacher_to_a_whole_exported_model(photos, dinov3):
    train_here(photos, "student", "--teacher", dinov3, "--steps", 1, "evaluation.knn_every=0")
    command_here("fit", "--weights", "student", "--data", photos, "--output-dir", "model", "train.num_workers=0")
    command_here("export", "--weights", "model", "--format", "timm", "--output-dir", "exported")
    assert read_weights("exported").arch.family == "dinov2"
    for folder in ("student", "model", "exported"):
        assert read_weights(folder).licenses == ["dinov3"]
        assert "with a copy of it" in " ".join(Path(folder, "NOTICE_dinov3.txt").read_text().split())


def test_adapters_on_a_dinov3_merge_into_an_onnx_model_without_trigonometry(photos, dinov3):
    onnx = pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    train_here(photos, "run", "--init", dinov3, "adapt.lora_rank=2", "--steps", 2, "evaluation.knn_every=0")
    command_here("export", "--weights", "run", "--format", "onnx", "--output-dir", "onnx")
    assert not {"If", "Cos", "Sin"} & {node.op_type for node in onnx.load("onnx/model.onnx").graph.node}
    (features,) = onnxruntime.InferenceSession("onnx/model.onnx").run(["features"], {"images": IMAGES.numpy()})
    np.testing.assert_allclose(features, load_backbone("run")(IMAGES).detach(), atol=1e-4)
    assert Path("onnx/NOTICE_dinov3.txt").exists()


def test_each_block_step_and_crop_size_has_its_own_rescaling_and_the_teacher_none(dinov3):
    method = first_step(f"student.pretrained_weights={dinov3}").method
    factors = []
    for step in range(20):
        method.before_step(step)
        factors += [factor for patches in (1, 4) for factor in method.student.module.backbone.rescalings(patches)]
    assert len(set(factors)) == len(factors)
    assert 0.5 < min(factors) < 0.6 < 1.7 < max(factors) < 2
    assert method.teacher.module.backbone.rescalings is None


def test_the_initial_weights_as_the_anchor_see_the_students_normalization(dinov3):
    settings = (f"student.pretrained_weights={dinov3}", "gram.loss_weight=1", "data.std=[0.1,0.1,0.1]")
    train_step = first_step(
        *settings, "student.drop_path_rate=0", "student.rope_rescale=1", "ibot.mask_sample_probability=0"
    )
    assert train_step(next_micro_batches(train_step, "FashionMNIST:split=TEST"))["gram_loss"] < 1e-9


def test_a_presets_crops_are_fitted_to_the_patches_but_not_the_users(dinov3, printed):
    config = tiny_config(
        f"student.pretrained_weights={dinov3}", "crops.global_crops_size=36", "crops.local_crops_size=28"
    )
    crops = method_class(config).start(config, frozenset()).config.crops
    assert (crops.global_crops_size, crops.local_crops_size) == (32, 32)
    assert "crops.global_crops_size=32" in printed()
    with pytest.raises(UserError, match="multiple of the patch size"):
        method_class(config).start(config, frozenset({"crops.local_crops_size"}))


@pytest.mark.parametrize(
    "settings", [("gram.loss_weight=1",), ("gram.teacher=x",), ("gram.loss_weight=1", "--teacher=x")]
)
def test_anchoring_that_could_not_act_is_refused(settings, photos):
    assert "Gram anchoring needs" in train_here(photos, "run", *settings, status=2)
