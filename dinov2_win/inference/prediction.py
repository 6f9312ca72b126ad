"""What each rank does for `predict`: label images, or write their masks, with an evaluation's model."""

import contextlib
import logging
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import cast

import numpy as np

from dinov2_win.config.inheritance import Given, inheriting
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.images.label_masks import Legend, is_predicted_mask
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation.classification.predictors import Predictor, Ranking
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.segmentation.segmenters import Segmenter, for_each_image, likeliest
from dinov2_win.evaluation.setup import resources_for, with_image_settings, within_free_memory
from dinov2_win.evaluation.stored_model import StoredModel
from dinov2_win.inference import image_tables
from dinov2_win.inference.inputs import Inputs
from dinov2_win.inference.output_kinds import PREDICTIONS, PREDICTIONS_FILE
from dinov2_win.system import files, outputs, waiting
from dinov2_win.system.output_names import paths_inside
from dinov2_win.system.text import counted

log = logging.getLogger(__name__)

MASK = outputs.Kind("a prediction", is_predicted_mask)


@within_free_memory
def write_predictions(
    dist_ctx: DistContext, model_path: Path, data: str, given: Given, batch_size: int | None, output: Path, table: Path
) -> None:
    """Predict on all ranks, and write the CSV file `table`. It has labels, or lists the masks in its folder."""
    model = StoredModel.load(model_path)
    if model.legend and table == output:
        raise UserError("This model writes a mask for each image, so --output must be a folder.")
    config = inheriting(given.config, model.settings, given.keys, "the model")
    backbone = with_image_settings(model.backbone, config)
    inputs = Inputs(data, config.data, backbone.arch.in_chans, output=table.parent)
    extractor = FeatureExtractor(dist_ctx, backbone, resources_for(dist_ctx, config, batch_size), config.data)

    folder = files.writable_folder(table.parent)
    with outputs.claimed(table, PREDICTIONS) if dist_ctx.is_main else contextlib.nullcontext():
        if model.legend:
            count = _write_masks(extractor, cast(Segmenter, model.head), model.legend, inputs, folder)
            log.info("Wrote %s to %s.", counted(count, "mask"), folder)
        else:
            _write_labels(extractor, cast(Predictor, model.head), model.classes, inputs, table)


def _write_labels(extractor: FeatureExtractor, head: Predictor, classes: list[str], inputs: Inputs, path: Path) -> None:
    dist_ctx = extractor.dist_ctx
    dataset = inputs.images
    rankings = []
    indices = []
    for chunk in extractor.chunks(dataset, np.arange(len(dataset)), head.kind):
        with failing_together(dist_ctx):
            if dist_ctx.is_main:
                rankings.append(head.rank(chunk, dist_ctx.device))
                indices.append(chunk.indices)
    if dist_ctx.is_main:
        done = np.concatenate(indices)
        left_out = inputs.left_out(done, extractor.skipped(dataset))
        image_tables.write_predictions(path, dataset, done, Ranking.join(rankings), classes, left_out=left_out)
        log.info("Wrote the labels of %s to %s.", counted(len(done), "image"), path)


def _write_masks(
    extractor: FeatureExtractor, segmenter: Segmenter, legend: Legend, inputs: Inputs, folder: Path
) -> int:
    """Write a mask for each image, and a table of them. Return their number. No mask of the user's is replaced."""
    images = inputs.images
    paths = mask_paths(images, folder)
    with failing_together(extractor.dist_ctx):
        if extractor.dist_ctx.is_main:
            for path in paths:
                outputs.check_replaceable(path, MASK)
            outputs.remove_partial_files(paths)

    def predict(_: int, pixels: np.ndarray) -> bytes:
        return legend.encode(likeliest(segmenter.class_scores(extractor, pixels), pixels.shape[:2]))

    indices = []
    for index, mask in for_each_image(extractor, images, predict):
        indices.append(index)
        if extractor.dist_ctx.is_main:
            save_mask(paths[index], mask)
    if extractor.dist_ctx.is_main:
        names = [f"./{paths[index].relative_to(folder).as_posix()}" for index in indices]
        table = folder / PREDICTIONS_FILE
        left_out = inputs.left_out(indices, extractor.skipped(images))
        image_tables.write_csv(table, images, np.array(indices), ["mask"], lambda row: [names[row]], left_out)
    return len(indices)


def mask_paths(images: Dataset, folder: Path) -> list[Path]:
    """Name each mask as its image. Where two would be one, as for `a.jpg` and `a.tif`, they keep their extensions."""
    names = []
    for index in range(len(images)):
        file = images.file_name(index)
        stem = file.removesuffix(PurePosixPath(file).suffix)
        position = "".join(f"_{key}{value}" for key, value in images.position(index).items())
        names.append((f"{stem}{position}.png", f"{file}{position}.png"))
    uses = Counter(short.casefold() for short, _ in names)
    wanted = [short if uses[short.casefold()] == 1 else long for short, long in names]
    return paths_inside(folder, wanted, reserved=[PREDICTIONS_FILE])


def save_mask(path: Path, content: bytes) -> None:
    """Write one mask, in a folder that may be new."""
    with contextlib.suppress(OSError):  # Writing then says why.
        path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path, content)
    waiting.heartbeat()
