"""Supervised fine-tuning: the backbone and a head learn from labels or masks together.

`fit --train-backbone` starts it from a head that it has fitted on frozen features. Started from a plain backbone, it
learns the images' classes with a fresh head.
"""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.config import Config
from dinov2_win.data.images.label_masks import IGNORED
from dinov2_win.data.loading.batches import Batch
from dinov2_win.data.manifest.targets import MULTILABEL, REGRESS, SEGMENT
from dinov2_win.data.transforms.views import BatchSpec, Frame, dinov2_views
from dinov2_win.errors import UserError
from dinov2_win.evaluation.fitting.objectives import Number, Objective, OneClass, Tags
from dinov2_win.evaluation.frozen_model import pooled
from dinov2_win.evaluation.segmentation.segmenters import FineSegmenter
from dinov2_win.evaluation.stored_model import StoredModel
from dinov2_win.methods.base import Context, Method
from dinov2_win.methods.costs import FP32, Footprint, Sizes
from dinov2_win.methods.encoders import Encoder
from dinov2_win.methods.start import Start
from dinov2_win.models.architecture import Architecture
from dinov2_win.models.drop_path import BranchScales
from dinov2_win.models.layers import Linear
from dinov2_win.models.mask_decoder import MaskDecoder
from dinov2_win.storage.locate import locate_weights
from dinov2_win.storage.reading import read_weights
from dinov2_win.storage.tensor_files import read_tensor_file

_HEAD = "head."
_TRIAL_CLASSES = [str(number) for number in range(10)]  # where no data has been opened
_DECODER_VALUES = 96  # that the decoder holds for each pixel, besides its logits


class ImageModel(Encoder):
    """A linear layer on the class token and the mean patch."""

    def __init__(self, arch: Architecture, outputs: int) -> None:
        super().__init__(arch)
        self.head = Linear(2 * arch.embed_dim, outputs)

    def forward(self, crops: Sequence[Tensor], branch_scales: BranchScales | None = None) -> Tensor:
        (tokens,) = self.backbone.transform(self.backbone.prepare_crops(crops, None), branch_scales)
        return self.head(pooled(tokens, self.backbone.first_patch))


class PixelModel(Encoder):
    """A decoder on the patches."""

    def __init__(self, arch: Architecture, outputs: int) -> None:
        super().__init__(arch)
        self.head = MaskDecoder(arch.embed_dim, arch.in_chans, outputs)

    def forward(self, crops: Sequence[Tensor], branch_scales: BranchScales | None = None) -> Tensor:
        (tokens,) = self.backbone.transform(self.backbone.prepare_crops(crops, None), branch_scales)
        return self.head(tokens[:, self.backbone.first_patch :], crops[0])


class Supervised(Method[Tensor]):
    """Minimizes the mean loss over all of a step's labeled images, or over all of its labeled pixels."""

    def __init__(self, context: Context) -> None:
        self._labels = context.record.get("classes") or _TRIAL_CLASSES  # the dataset's distinct ones
        self._outputs = context.record.get("outputs", self._labels)
        self._segments = context.config.data.task == SEGMENT
        super().__init__(context)

    @classmethod
    def start(cls, config: Config, cli_keys: frozenset[str]) -> Start:
        start = super().start(config, cli_keys)
        source = config.student.pretrained_weights
        if not config.data.task:
            return start
        if not source or locate_weights(source).suffix != ".safetensors":
            raise UserError("With data.task, fine-tuning starts from a fitted head. Use `fit --train-backbone`.")
        model = StoredModel.load(locate_weights(source))
        tensors = {_HEAD + name: tensor for name, tensor in _layer_of(model.head).items()}
        scale = [getattr(model.head, name, 0) for name in ("mean", "deviation")]
        return dataclasses.replace(
            start, tensors=start.tensors | tensors, record={"outputs": model.classes, "scale": scale}
        )

    @classmethod
    def batch_spec(cls, config: Config) -> BatchSpec:
        view = dinov2_views(config)[0]
        if config.data.task == SEGMENT:
            return BatchSpec([[dataclasses.replace(view, frame=Frame.SHORT_SIDE)]], has_masks=True)
        frame = Frame.SQUEEZED if config.evaluation.squeeze else Frame.IMAGE
        return BatchSpec([[dataclasses.replace(view, frame=frame)]], has_labels=True)

    def build_student(self) -> Encoder:
        return (PixelModel if self._segments else ImageModel)(self.config.architecture, len(self._outputs))

    def compute_targets(self, batches: Sequence[Batch], step: int) -> list[Tensor]:
        """Give each batch the number of labeled images or pixels in the whole step, for each of its images."""
        own = torch.stack([self._is_labeled(batch).sum() for batch in batches]).sum(0, keepdim=True)
        total = self.context.all_gather(own.float())().sum()
        return [total.clamp(min=1) / self.config.global_batch] * len(batches)

    def loss(self, batch: Batch, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        assert batch.labels is not None, "The batch's spec has asked for them."
        outputs = self.student(batch.crops, batch.branch_scales).float()
        if self._segments:
            summed = F.cross_entropy(outputs, batch.labels.long(), ignore_index=IGNORED, reduction="sum")
        else:
            losses = self._objective.tuning_losses(outputs, self._targets[batch.labels])
            summed = (losses * self._is_labeled(batch)).sum()
        loss = summed / (targets * len(batch))
        return loss, {"supervised_loss": loss}

    def footprint(self, sizes: Sizes) -> Footprint:
        side = self.config.crops.global_crops_size
        for_each_pixel = sizes.dtype.itemsize * _DECODER_VALUES + 4 * FP32 * len(self._outputs)
        return Footprint(loss=sizes.pass_images * side**2 * for_each_pixel if self._segments else 0)

    @functools.cached_property
    def _objective(self) -> Objective:
        if self.config.data.task == REGRESS:
            return Number(*self.context.record["scale"])
        return (Tags if self.config.data.task == MULTILABEL else OneClass)(self._outputs)

    @functools.cached_property
    def _targets(self) -> Tensor:
        return self._objective.targets(self._labels).to(self.context.device)

    def _is_labeled(self, batch: Batch) -> Tensor:
        assert batch.labels is not None, "The batch's spec has asked for them."
        return batch.labels != IGNORED if self._segments else batch.labels >= 0


def tuned_model(start: StoredModel, result: Path) -> StoredModel:
    """Return the model that a run has made of `start`, from the file of its `result`."""
    tensors, _ = read_tensor_file(result)
    tensors = tensors.get("teacher", tensors)
    layer: dict[str, Any] = {name.removeprefix(_HEAD): own for name, own in tensors.items() if name.startswith(_HEAD)}
    head = FineSegmenter(layer) if isinstance(start.head, FineSegmenter) else dataclasses.replace(start.head, **layer)
    backbone = dataclasses.replace(read_weights(str(result)), preprocessing=start.backbone.preprocessing)
    return dataclasses.replace(start, backbone=backbone, head=head)


def _layer_of(head: Any) -> dict[str, Tensor]:
    return head.state if isinstance(head, FineSegmenter) else {"weight": head.weight, "bias": head.bias}
