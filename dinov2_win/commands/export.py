"""The `export` command."""

import logging
from dataclasses import dataclass
from pathlib import Path

from dinov2_win.commands.base import Configured, image_size_flag, output_dir_flag, weights_flag
from dinov2_win.config.flags import REQUIRED, flag, whole_number
from dinov2_win.config.inheritance import Given
from dinov2_win.errors import UserError
from dinov2_win.models.families import family_named
from dinov2_win.storage.evaluation_folder import locate_predictor
from dinov2_win.storage.locate import EXAMPLE_FILE, HUB_FILE, locate_weights
from dinov2_win.system import extras, files, outputs
from dinov2_win.system.events import Finished

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ExportRequest(Configured):
    """Write a whole model as ONNX, or a backbone for ONNX, timm, transformers or the original's code (hub)."""

    name = "export"

    weights: str | None = weights_flag(None)
    model: str | None = flag(
        None, "in place of --weights: the --output-dir of `fit` or `evaluate`, with its head", metavar="DIR"
    )
    layout: str = flag(REQUIRED, "the library that will load it", "--format", choices=("hub", "timm", "hf", "onnx"))
    output_dir: str = output_dir_flag(REQUIRED, "the folder to write to")
    image_size: int | None = image_size_flag(usual="the size that it was trained at")
    block_chunks: int = flag(
        0,
        "for hub: name the blocks as the original does with student.block_chunks=N",
        parse=whole_number(0),
        metavar="N",
    )
    overwrite: bool = flag(False, "also replace files that are not this model's export")

    def run(self) -> Finished:
        given = self.given()
        if bool(self.weights) == bool(self.model):
            raise UserError("Give either --model, for a whole model, or --weights, for a backbone.")
        if self.layout == "onnx":
            extras.require("ONNX", "onnx", "onnxscript", "onnxruntime")
        if self.block_chunks and self.layout != "hub":
            raise UserError("--block-chunks is for the original's code, and needs --format hub.")
        source = locate_weights(self.weights) if self.weights else self._locate_model()
        folder = files.writable_folder(self.output_dir)
        with outputs.guarded(folder, given.config.data.wait_seconds):
            if self.weights:
                self._export_backbone(self.weights, given, source, folder)
            else:
                self._export_model(source, folder)
        return Finished(files.plain(folder))

    def _export_backbone(self, weights: str, given: Given, source: Path, folder: Path) -> None:
        # It needs no card, so it runs in this process. Importing torch takes seconds, and comes after the checks.
        from dinov2_win.evaluation.setup import load_for_eval
        from dinov2_win.storage.exports import writing

        if source == folder / writing.weights_file(self.layout):
            raise UserError(f"The export would overwrite its own source, {source}. Choose another --output-dir.")
        backbone = load_for_eval(weights, given)
        # The original resizes positions as we do, so it gets them whole. ONNX takes the one size that is scored at.
        usual_sizes = {"hub": backbone.arch.image_size, "onnx": backbone.preprocessing.image_size}
        image_size = given.config.evaluation.image_size or usual_sizes.get(self.layout, backbone.trained_size)
        backbone = backbone.resized(image_size)
        family = family_named(backbone.arch.family)
        lines = family.hub_instructions(backbone.arch, HUB_FILE, self.block_chunks) if self.layout == "hub" else []
        writing.export(backbone, self.layout, folder, self.overwrite, self.block_chunks)
        log.info("Exported for %d-pixel images. To load it, see %s.", image_size, folder / EXAMPLE_FILE)
        if lines:
            log.info("In the original's code:\n  %s", "\n  ".join(lines))

    def _locate_model(self) -> Path:
        if self.layout != "onnx":
            raise UserError(f"Only --format onnx holds a head. For the backbone alone, give {self.model} as --weights.")
        if self.image_size:
            raise UserError("A model is exported at the size that it was fitted at. Leave out --image-size.")
        return locate_predictor(self.model or "")

    def _export_model(self, source: Path, folder: Path) -> None:
        from dinov2_win.evaluation.stored_model import StoredModel
        from dinov2_win.inference.onnx_model import export_model

        export_model(StoredModel.load(source), folder, self.overwrite)
        log.info("Exported the whole model. To use it without torch: python %s IMAGE...", folder / EXAMPLE_FILE)
