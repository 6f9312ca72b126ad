"""What each rank does for `predict`: apply a stored model to new images."""

import collections
import contextlib
import functools
import logging
from pathlib import Path
from typing import cast

import numpy as np

from dinov2_win.config.inheritance import Given, inheriting
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.images.decoding import decode
from dinov2_win.data.images.image_ref import UnreadableImage
from dinov2_win.data.images.label_masks import Legend, is_predicted_mask, marked_png
from dinov2_win.data.loading.corrupt_images import Skipped, too_many
from dinov2_win.data.transforms.preprocessing import as_viewed
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation.answers import Answers, ImageHead
from dinov2_win.evaluation.features import FeatureExtractor, Features
from dinov2_win.evaluation.fitting.anomalies import AnomalyDetector, heat_map
from dinov2_win.evaluation.segmentation.segmenters import Segmenter, for_each_image, likeliest
from dinov2_win.evaluation.setup import resources_for, with_image_settings, within_free_memory
from dinov2_win.evaluation.stored_model import StoredModel
from dinov2_win.inference import image_tables
from dinov2_win.inference.heat_maps import painted
from dinov2_win.inference.inputs import Inputs, warn_of_stretching
from dinov2_win.inference.mask_files import mask_paths, save_mask, save_streamed_mask, write_tiff
from dinov2_win.inference.output_kinds import PREDICTIONS, PREDICTIONS_FILE
from dinov2_win.inference.scenes import Scene
from dinov2_win.system import outputs, waiting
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
    inputs = Inputs(data, config.data, backbone.arch.in_chans, output=table.parent, cuts_tiles=not model.legend)
    warn_of_stretching(backbone, inputs.images, config.data)
    extractor = FeatureExtractor(dist_ctx, backbone, resources_for(dist_ctx, config, batch_size), config.data)

    folder = table.parent
    with outputs.claimed(table, PREDICTIONS) if dist_ctx.is_main else contextlib.nullcontext():
        if model.legend:
            count = _write_masks(extractor, cast(Segmenter, model.head), model.legend, inputs, folder)
            log.info("Wrote %s to %s.", counted(count, "mask"), folder)
        else:
            _write_labels(extractor, model, inputs, table, with_pictures=table != output)


def _write_labels(
    extractor: FeatureExtractor, model: StoredModel, inputs: Inputs, path: Path, with_pictures: bool
) -> None:
    """In a folder, an anomaly detector also leaves a heat map for each image."""
    dist_ctx = extractor.dist_ctx
    dataset = inputs.images
    head = cast(ImageHead, model.head)
    answer = functools.partial(head.answers, names=model.classes, device=dist_ctx.device)
    if with_pictures and isinstance(head, AnomalyDetector):
        paths = _claim(dist_ctx, mask_paths(dataset, path.parent))
        answer = functools.partial(_answer_with_heat_maps, extractor, head, dataset, paths)
    parts = []
    indices = []
    for chunk in extractor.chunks(dataset, np.arange(len(dataset)), head.kind):
        with failing_together(dist_ctx):
            if dist_ctx.is_main:
                parts.append(answer(chunk))
                indices.append(chunk.indices)
    if dist_ctx.is_main:
        done = np.concatenate(indices)
        left_out = inputs.left_out(done, extractor.skipped(dataset))
        image_tables.write_predictions(path, dataset, done, Answers.join(parts), left_out=left_out)
        log.info("Wrote the labels of %s to %s.", counted(len(done), "image"), path)


def _answer_with_heat_maps(
    extractor: FeatureExtractor, head: AnomalyDetector, dataset: Dataset, paths: list[Path], chunk: Features
) -> Answers:
    preprocessing = extractor.preprocessing
    patch_scores = head.patch_scores(chunk.values, extractor.dist_ctx.device)
    for index, own in zip(chunk.indices.tolist(), patch_scores, strict=True):
        with contextlib.suppress(UnreadableImage):
            view = as_viewed(decode(dataset.ref(index), extractor.decoding), preprocessing)
            save_mask(paths[index], marked_png(painted(view, heat_map(own, preprocessing.image_size), head.threshold)))
    return head.answers_to(patch_scores)


def _write_masks(
    extractor: FeatureExtractor, segmenter: Segmenter, legend: Legend, inputs: Inputs, folder: Path
) -> int:
    """Write a mask for each image, and a table of them. Return their number. No mask of the user's is replaced."""
    is_main = extractor.dist_ctx.is_main
    images = inputs.images
    scenes = _find_scenes(extractor, images)
    extensions = ["tif" if index in scenes and scenes[index].needs_tiff else "png" for index in range(len(images))]
    paths = _claim(extractor.dist_ctx, mask_paths(images, folder, extensions))

    def predict(index: int) -> bytes:
        pixels = decode(images.ref(index), extractor.decoding)
        return legend.encode(likeliest(segmenter.class_scores(extractor, pixels), pixels.shape[:2]))

    done = []
    skipped: Skipped = {}
    for index, scene in scenes.items():
        try:
            _write_scene(extractor, segmenter, legend, scene, paths[index])
            done.append(index)
        except UnreadableImage as error:
            skipped[images.ref(index).name] = str(error)
    extractor.count_corrupt_images(images, skipped, images_read=len(scenes))
    others = [index for index in range(len(images)) if index not in scenes]
    for index, mask in for_each_image(extractor, images, predict, others):
        done.append(index)
        if is_main:
            save_mask(paths[index], mask)
    if not done:
        raise too_many(extractor.skipped(images))
    if is_main:
        done.sort()
        names = [f"./{paths[index].relative_to(folder).as_posix()}" for index in done]
        left_out = inputs.left_out(done, extractor.skipped(images))
        table = folder / PREDICTIONS_FILE
        image_tables.write_csv(table, images, np.array(done), ["mask"], lambda row: [names[row]], left_out)
    return len(done)


def _find_scenes(extractor: FeatureExtractor, images: Dataset) -> dict[int, Scene]:
    scenes = {}
    for index in range(len(images)):
        waiting.heartbeat()
        with contextlib.suppress(UnreadableImage):  # It is reported with the others.
            scenes[index] = Scene(images.ref(index), extractor.limits, extractor.decoding.channels)
    return {index: scene for index, scene in scenes.items() if scene.needs_bands}


def _write_scene(extractor: FeatureExtractor, segmenter: Segmenter, legend: Legend, scene: Scene, path: Path) -> None:
    bands = scene.bands(extractor, segmenter)
    if not extractor.dist_ctx.is_main:
        collections.deque(bands, maxlen=0)
    elif scene.needs_tiff:
        save_streamed_mask(path, lambda file: write_tiff(file, bands, scene.shape, legend, scene.geo_tags))
    else:
        save_mask(path, legend.encode(np.concatenate(list(bands))))


def _claim(dist_ctx: DistContext, paths: list[Path]) -> list[Path]:
    """Refuse `paths` unless each is free, or holds an earlier prediction."""
    with failing_together(dist_ctx):
        if dist_ctx.is_main:
            for path in paths:
                outputs.check_replaceable(path, MASK)
            outputs.remove_partial_files(paths)
    return paths
