"""The linear probe's grid of classifiers, trained at once on shared features."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from dinov2_win.errors import UserError, check_format_version
from dinov2_win.evaluation.features import PROBE_BLOCKS
from dinov2_win.evaluation.metrics import top5
from dinov2_win.system.files import write_atomically
from dinov2_win.weights.integrity import CHECKSUM_KEY, check_tensors, checksum

VERSION = 1
RATES = (*(float(f"{digit}e-{power}") for power in (5, 4, 3, 2) for digit in (1, 2, 5)), 0.1)


class Classifiers(nn.Module):
    """One for each of {last block, last four} x {without, with pooled patches} x rates."""

    def __init__(self, width: int, features: int, classes: int, rates: Sequence[float], device: torch.device) -> None:
        super().__init__()
        inputs = [(blocks, pooled) for blocks in (1, PROBE_BLOCKS) for pooled in (False, True)]
        self.descriptions = [{"blocks": b, "avgpool": p, "learning_rate": rate} for b, p in inputs for rate in rates]
        self._spans = [slice(max(0, features - (b + 1) * width), features - width * (not p)) for b, p in inputs]
        generator = torch.Generator().manual_seed(0)
        shapes = [(len(rates) * classes, span.stop - span.start) for span in self._spans]
        self.weights = nn.ParameterList(0.01 * torch.randn(shape, generator=generator) for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(rows) for rows, _ in shapes)
        self.to(device)
        self._rates = torch.tensor([*rates] * len(inputs), device=device)
        self._optimizer = torch.optim.SGD(self.parameters(), lr=1.0, momentum=0.9)
        for parameter in self.parameters():
            self._optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def forward(self, features: Tensor) -> Tensor:
        """[B, features] to logits [B, classifiers, classes]."""
        logits = [F.linear(features[:, span], w, b) for span, w, b in zip(self._spans, self.weights, self.biases)]
        return torch.cat(logits, dim=1).unflatten(1, (len(self._rates), -1))

    def learn(self, features: Tensor, labels: Tensor, progress: float, batch_size: int) -> None:
        logits = self(features).transpose(1, 2)
        losses = F.cross_entropy(logits, labels[:, None].expand(-1, len(self._rates)), reduction="none").mean(0)
        self._optimizer.zero_grad()
        (losses * self._rates).sum().backward()  # under SGD, weighting a loss is the same as scaling its rate
        self._optimizer.param_groups[0]["lr"] = batch_size / 256 * (1 + math.cos(math.pi * progress)) / 2
        self._optimizer.step()

    @torch.no_grad()
    def predictions(self, features: Tensor, columns: list[int] | None) -> Tensor:
        """[classifiers, images, 5]."""
        parts = (self(part.to(self._rates.device))[..., columns or slice(None)] for part in features.split(256))
        return torch.cat([top5(logits).cpu() for logits in parts]).transpose(0, 1)

    def tensors(self) -> dict[str, Tensor]:
        """The live weights and momenta."""
        momenta = {f"momentum.{n}": self._optimizer.state[p]["momentum_buffer"] for n, p in self.named_parameters()}
        return self.state_dict() | momenta

    def save(self, path: Path, state: dict[str, Any]) -> None:
        header = {"dinov2_win": json.dumps(state | {"version": VERSION, "classifiers": self.descriptions})}
        tensors = {name: tensor.cpu() for name, tensor in self.tensors().items()}
        write_atomically(path, save(tensors, header | {CHECKSUM_KEY: checksum(tensors)}))

    def load(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            for name, tensor in self.tensors().items():
                if file.get_slice(name).get_shape() != list(tensor.shape):
                    raise UserError(f"{path} was trained for another model, other classes or other rates.")
                tensor.copy_(file.get_tensor(name))


def saved_state(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            state = json.loads(file.metadata()["dinov2_win"])
            check_tensors({name: file.get_tensor(name) for name in file.keys()}, file.metadata())  # noqa: SIM118
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"Cannot read the classifiers in {path} ({error}). Pass --no-resume to start again.") from error
    check_format_version(path, state["version"], VERSION)
    return state
