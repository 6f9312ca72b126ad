"""What a training method offers the trainer and the planner. They know no method but through this."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dinov2_win.config import Config, ResolvedConfig
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.loading.batches import Batch
from dinov2_win.data.loading.sampler import random_stream
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.data.transforms.views import BatchSpec
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.methods import adaptation
from dinov2_win.methods.costs import Footprint, Pass, Sizes
from dinov2_win.methods.encoders import Encoder
from dinov2_win.methods.network import Average, Network, Student
from dinov2_win.methods.schedules import schedule_at
from dinov2_win.methods.start import Start, start_from_weights
from dinov2_win.methods.targets import StartAllGather

TargetsT = TypeVar("TargetsT")

STUDENT = "student"


@dataclass(frozen=True)
class Context:
    """What a method is built from. The planner builds one with the defaults, which takes no memory."""

    config: ResolvedConfig
    record: Mapping[str, Any] = field(default_factory=dict)  # that of its `Start`, and with labels the `classes`
    device: torch.device = field(default_factory=lambda: torch.device("meta"))
    dtype: torch.dtype = torch.float32
    all_gather: StartAllGather = field(default_factory=lambda: DistContext().start_all_gather)
    memory_is_short: bool = False


class ParamGroup(NamedTuple):
    """How a parameter's learning rate and weight decay follow from the schedule."""

    lr_name: str  # the field of `ScheduleValues` that holds its rate
    lr_multiplier: float
    has_weight_decay: bool


class Reference(NamedTuple):
    """A network that does not change, whose score is to stand beside the result's."""

    title: str  # such as "frozen teacher"
    metric: str  # its score's name among the metrics
    network: Network
    preprocessing: Preprocessing


class Method(ABC, Generic[TargetsT]):
    """In each step the trainer calls `before_step`, `compute_targets`, `loss` for each batch, and `after_step`."""

    result: ClassVar[str] = STUDENT  # the network that is scored, and becomes the run's weights

    def __init__(self, context: Context) -> None:
        self.context = context
        self.config = context.config
        with torch.device("meta"):  # The trainer decides where the weights live.
            self.student = Student(self.fresh_student())
            self.networks: dict[str, Network] = {**self.build_others(), STUDENT: self.student}
        self.added_weights = adaptation.added_weights(self.student.module)

    @classmethod
    def start(cls, config: Config, cli_keys: frozenset[str]) -> Start:
        """Read the weights that a new run needs, and let them amend the config. Only the main rank does this."""
        if config.distill.teacher:
            raise UserError(f"train.method={config.method_name} has no use for --teacher. Leave out one of them.")
        return start_from_weights(config, cli_keys)

    @classmethod
    def build(cls, context: Context) -> "Method":
        """Return the method. A subclass may choose among its own."""
        return cls(context)

    @classmethod
    def batch_spec(cls, config: Config) -> BatchSpec:
        """Return what the method needs of each image."""
        return BatchSpec.of_dinov2(config)

    @abstractmethod
    def build_student(self) -> Encoder:
        """Return the student's module, with fresh weights."""

    def build_others(self) -> dict[str, Network]:
        """Return any further networks, by their prefixes in a checkpoint."""
        return {}

    def before_step(self, step: int) -> None:
        """Make whatever random choices are the same for all of a step's images."""
        self.student.module.backbone.rescalings = functools.partial(_draw_rescalings, self.config, step)

    def compute_targets(self, batches: Sequence[Batch], step: int) -> Sequence[TargetsT | None]:
        """Return what the student is to predict for each of the rank's batches. No gradient is taken."""
        return [None] * len(batches)

    @abstractmethod
    def loss(self, batch: Batch, targets: TargetsT) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the mean objective over a batch's images, and scalars to log. Its terms' names end in `_loss`."""

    def after_step(self, targets: Sequence[TargetsT], step: int) -> None:
        """Update whatever the optimizer does not. This is not called for a step that was skipped."""
        for network in self.averages:
            network.update(schedule_at(self.config, step).mom)

    def param_group(self, name: str) -> ParamGroup:
        """Return the group of the student's parameter `name`, such as `backbone.blocks.3.attn.qkv.weight`."""
        # Everything else decays, even the tokens and the position embedding, as in the original.
        has_weight_decay = not (name.endswith((".bias", ".gamma")) or ".norm" in name)
        if not name.startswith("backbone."):
            return ParamGroup("lr", 1.0, has_weight_decay)

        # Layer-wise decay: the nearer a layer is to the input, the lower its rate.
        _, part, *rest = name.split(".")
        depth = self.config.architecture.depth
        if part == "norm":
            layers_above = 0
        elif part == "blocks":
            layers_above = depth - int(rest[0])
        else:
            layers_above = depth + 1
        multiplier = self.config.optim.layerwise_decay**layers_above
        if part == "patch_embed":
            multiplier *= self.config.optim.patch_embed_lr_mult
        return ParamGroup("adapter_lr" if name in self.added_weights else "backbone_lr", multiplier, has_weight_decay)

    def passes(self) -> list[Pass]:
        """Return what the backbones compute for one image. The student's pass with gradients comes last."""
        views = self.batch_spec(self.config).views
        others = [Pass.over(network, views[:1]) for network in self.networks.values() if network is not self.student]
        return [*others, Pass.over(self.student, views)]

    def footprint(self, sizes: Sizes) -> Footprint:
        """Return the memory of whatever is not a weight or a backbone's work. A small head needs no estimate."""
        return Footprint()

    def references(self) -> list[Reference]:
        """Return the networks to be scored once, beside the result."""
        return []

    def validate(self, extractor: FeatureExtractor, images: Dataset) -> dict[str, float]:
        """Return further scores to log at each measurement of the result. All ranks call this."""
        return {}

    def other_state(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint must hold besides the networks, by their stored names."""
        return {}

    @property
    def averages(self) -> list[Average]:
        """The networks that follow the student."""
        return [network for network in self.networks.values() if isinstance(network, Average)]

    def fresh_student(self) -> Encoder:
        """Return the student's module, of which as much is trained as the `adapt` settings say."""
        student = self.build_student()
        adaptation.adapt_student(student.backbone, self.config)
        if not self.batch_spec(self.config).masks_patches:  # It would never get a gradient.
            student.backbone.mask_token.requires_grad_(False)
        return student

    def materialize(self, device: torch.device) -> None:
        """Give the networks memory. The student comes first, since others may share its weights."""
        for network in reversed(self.networks.values()):
            network.materialize(device)

    def state_dict(self) -> dict[str, Tensor]:
        """Return all live tensors by their stored names. One that is shared appears once, under the result's name."""
        by_identity: dict[int, tuple[str, Tensor]] = {}
        for prefix in dict.fromkeys([self.result, *self.networks]):
            for name, tensor in self.networks[prefix].tensors.items():
                by_identity.setdefault(id(tensor), (f"{prefix}.{name}", tensor))
        return dict(by_identity.values()) | self.other_state()


def _draw_rescalings(config: Config, step: int, patches: int) -> tuple[float, ...]:
    """They depend on the crops' size, but not on the batch, which the planner joins and splits."""
    rng = random_stream(config.train.seed, f"rescalings of {patches} patches", step)
    exponents = rng.uniform(-1, 1, config.architecture.depth)
    return tuple(np.power(config.student.rope_rescale, exponents).tolist())
