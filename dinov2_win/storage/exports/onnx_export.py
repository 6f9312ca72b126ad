"""Writing a backbone as ONNX, for images of one size in batches of any, and checking it in onnxruntime."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from dinov2_win.errors import RunError, UserError
from dinov2_win.models.vit import VisionTransformer
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.storage.locate import ONNX_FILE
from dinov2_win.system import files

log = logging.getLogger(__name__)

_ONE_FILE_BYTES = 2_000_000_000  # Protobuf holds no more, so larger weights go to a second file.
_TOLERANCE = 1e-3  # of the largest feature


class FeaturesAndPatches(nn.Module):
    """A backbone, with its class token and its patch tokens as outputs."""

    def __init__(self, vit: VisionTransformer) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        (tokens,) = self.vit.last_layers(images, 1)
        return tokens[:, 0], tokens[:, self.vit.first_patch :].unflatten(1, (self.vit.arch.grid, self.vit.arch.grid))


def write_onnx(backbone: BackboneWeights, model: nn.Module, output_names: list[str], folder: Path) -> None:
    """Write a `model` around the backbone, and raise an error if onnxruntime then gives other outputs than torch."""
    arch = backbone.arch
    model.eval()
    images = torch.randn(3, arch.in_chans, arch.image_size, arch.image_size, generator=torch.Generator().manual_seed(0))
    log.info("Converting the model to ONNX, which takes a minute or so.")
    with _quiet_exporter():
        program = torch.onnx.export(
            model,
            (images[:2],),
            input_names=["images"],
            output_names=output_names,
            dynamic_shapes=[{0: torch.export.Dim("batch")}],
            verbose=False,
        )
    assert program is not None, "Without a file, the exporter returns its result."

    is_large = sum(tensor.nbytes for tensor in backbone.tensors.values()) > _ONE_FILE_BYTES
    try:
        program.save(folder / ONNX_FILE, external_data=is_large)
    except OSError as error:
        raise UserError(f"Cannot write {folder / ONNX_FILE}: {files.describe(error)}") from error
    _check(folder / ONNX_FILE, model, images)


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter reports on operators that the model does not use, and on its own future."""
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        exporter_log.setLevel(level)


@torch.no_grad()
def _check(path: Path, model: nn.Module, images: Tensor) -> None:
    import onnxruntime

    log.info("Checking it in onnxruntime.")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    errors = [
        float((torch.from_numpy(actual) - expected).abs().max() / expected.abs().max())
        for batch in (images[:1], images)
        for actual, expected in zip(session.run(None, {"images": batch.numpy()}), model(batch), strict=True)
    ]
    del session  # Windows cannot move a file that is open.
    if not all(error <= _TOLERANCE for error in errors):
        raise RunError(
            f"onnxruntime's outputs differ from torch's by {max(errors):.1e} of their size. Nothing was written."
        )
    log.info(
        "In onnxruntime, batches of 1 and 3 images give torch's outputs to within %.0e of their size.", max(errors)
    )
