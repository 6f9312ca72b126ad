"""The linear probe's grid of classifiers, which are all trained at once on the same features."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinov2_win.errors import UserError
from dinov2_win.evaluation.classification.predictors import LinearPredictor
from dinov2_win.evaluation.frozen_model import PROBE_BLOCKS, FeatureKind
from dinov2_win.storage.migrations import PROBE_VERSION, upgrade_probe
from dinov2_win.storage.tensor_files import read_tensor_file, write_safetensors

REHEARSAL = "rehearsal."  # begins the names of the second grid's tensors
_REFERENCE_BATCH_SIZE = 256  # The learning rates hold at this batch size, and scale in proportion to it.


class _Input(NamedTuple):
    """Which of the probe's features a classifier sees."""

    blocks: int  # the class tokens of this many last blocks
    avgpool: bool  # and, if true, the mean patch token

    def columns(self, embed_dim: int, feature_dim: int) -> slice:
        # A row of features is [..., class token of block -2, class token of block -1, mean patch token].
        class_tokens_end = feature_dim - embed_dim
        start = max(0, class_tokens_end - self.blocks * embed_dim)
        return slice(start, feature_dim if self.avgpool else class_tokens_end)


_INPUTS = [_Input(blocks, avgpool) for blocks in (1, PROBE_BLOCKS) for avgpool in (False, True)]


def bytes_needed(embed_dim: int, feature_dim: int, num_classes: int, rates: int, batch_size: int) -> int:
    """Return the memory for weights, gradients, momentum and a copy to save, and for a step's logits."""
    widths = [len(range(feature_dim)[kind.columns(embed_dim, feature_dim)]) for kind in _INPUTS]
    return 4 * rates * num_classes * (4 * sum(widths) + 4 * len(_INPUTS) * batch_size)


class Classifiers(nn.Module):
    """One linear classifier for each kind of input and each learning rate, with their SGD optimizer.

    The classifiers that share an input are stacked in one weight matrix of shape [rates * classes, input width].
    """

    def __init__(
        self, embed_dim: int, feature_dim: int, num_classes: int, learning_rates: Sequence[float], device: torch.device
    ) -> None:
        super().__init__()
        self.descriptions = [
            {"blocks": blocks, "avgpool": avgpool, "learning_rate": rate}
            for blocks, avgpool in _INPUTS
            for rate in learning_rates
        ]
        self._learning_rates = torch.tensor([about["learning_rate"] for about in self.descriptions], device=device)
        self._input_columns = [kind.columns(embed_dim, feature_dim) for kind in _INPUTS]

        generator = torch.Generator().manual_seed(0)
        outputs = len(learning_rates) * num_classes
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for columns in self._input_columns:
            self.weights.append(0.01 * torch.randn(outputs, columns.stop - columns.start, generator=generator))
            self.biases.append(torch.zeros(outputs))
        self.to(device)

        # SGD would create its buffers at the first step, but a resumed probe needs them earlier, to load into.
        self._optimizer = torch.optim.SGD(self.parameters(), lr=1.0, momentum=0.9)
        for parameter in self.parameters():
            self._optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def forward(self, features: Tensor) -> Tensor:
        """Map features [B, feature_dim] to logits [B, classifiers, classes]."""
        logits = [
            F.linear(features[:, columns], weight, bias)
            for columns, weight, bias in zip(self._input_columns, self.weights, self.biases)
        ]
        return torch.cat(logits, dim=1).unflatten(1, (len(self.descriptions), -1))

    def train_step(self, features: Tensor, labels: Tensor, progress: float, batch_size: int) -> None:
        """Update every classifier once. `progress` runs from 0 to 1 along the cosine schedule."""
        logits = self(features).transpose(1, 2)  # [B, classes, classifiers]
        targets = labels[:, None].expand(-1, len(self.descriptions))
        losses = F.cross_entropy(logits, targets, reduction="none").mean(0)  # [classifiers]

        # Under SGD, weighting a classifier's loss is the same as scaling its learning rate.
        self._optimizer.zero_grad()
        (losses * self._learning_rates).sum().backward()

        cosine_decay = (1 + math.cos(math.pi * progress)) / 2
        self._optimizer.param_groups[0]["lr"] = batch_size / _REFERENCE_BATCH_SIZE * cosine_decay
        self._optimizer.step()

    @torch.no_grad()
    def predictors(self) -> list[LinearPredictor]:
        """Return each classifier as it stands, in the order of `descriptions`."""
        rates = len(self.descriptions) // len(_INPUTS)
        return [
            LinearPredictor(weight, bias, FeatureKind.PROBE, columns.start)
            for columns, weights, biases in zip(self._input_columns, self.weights, self.biases)
            for weight, bias in zip(weights.detach().cpu().chunk(rates), biases.detach().cpu().chunk(rates))
        ]

    def tensors(self, prefix: str = "") -> dict[str, Tensor]:
        """Return the parameters and their momentum buffers. These are not copies, so they can be written to."""
        tensors = dict(self.state_dict())
        for name, parameter in self.named_parameters():
            tensors[f"momentum.{name}"] = self._optimizer.state[parameter]["momentum_buffer"]
        return {prefix + name: tensor for name, tensor in tensors.items()}

    def save(self, path: Path, state: dict[str, Any], rehearsal: "Classifiers | None") -> None:
        """Write the tensors, and those of any `rehearsal`, with `state` in the file's header."""
        tensors = self.tensors() | (rehearsal.tensors(REHEARSAL) if rehearsal else {})
        about = {"version": PROBE_VERSION, "classifiers": self.descriptions, "has_rehearsal": bool(rehearsal)}
        write_safetensors(path, tensors, state | about)

    def load(self, saved: "SavedClassifiers", prefix: str = "") -> None:
        """Take the parameters and momentum buffers from a file's content."""
        for name, tensor in self.tensors(prefix).items():
            if name not in saved.tensors or saved.tensors[name].shape != tensor.shape:
                raise UserError(f"{saved.path} was trained for another model, other classes or other rates.")
            tensor.copy_(saved.tensors[name])


class SavedClassifiers(NamedTuple):
    """The content of a file that `Classifiers.save` wrote."""

    path: Path
    tensors: dict[str, Tensor]
    state: dict[str, Any]


def read_classifiers(path: Path, advice: str) -> SavedClassifiers:
    """Read a file of classifiers, and check it for damage."""
    try:
        tensors, state = read_tensor_file(path)
    except UserError as error:
        raise UserError(f"Cannot read the classifiers. {error} {advice}") from error
    if not state or "classifiers" not in state:
        is_head = {name.rpartition(".")[2] for name in tensors} == {"weight", "bias"} and len(tensors) == 2
        kind = "one finished linear head, such as those released with DINOv2" if is_head else "other weights"
        raise UserError(f"{path} holds {kind}, and not the grid of classifiers that a linear probe saves. {advice}")
    return SavedClassifiers(path, tensors, upgrade_probe(path, state))
