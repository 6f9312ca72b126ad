"""The pictures of the `visualize` command."""

import dataclasses
import logging
from pathlib import Path

from PIL import Image

from dinov2_win.config import Config
from dinov2_win.config.inheritance import Given
from dinov2_win.config.validation import check_image_settings, check_normalization_scale
from dinov2_win.data.channel_statistics import measure_channel_statistics
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation.features import FeatureExtractor, Resources
from dinov2_win.evaluation.setup import load_for_eval, within_free_memory
from dinov2_win.inference.inputs import Inputs
from dinov2_win.reports import feature_maps, samples
from dinov2_win.reports.image_grids import PICTURE, encode, image_grid
from dinov2_win.system import files, outputs

log = logging.getLogger(__name__)


@within_free_memory
def draw(
    dist_ctx: DistContext, kind: str, weights: str, data: str, given: Given, count: int, size: int | None, path: Path
) -> None:
    """Draw a picture of this `kind`, and write it to `path`."""
    settings = given.config.data
    with outputs.claimed(path, PICTURE):
        if kind == "crops":
            picture = draw_crops(data, given.config, count, path)
        else:
            backbone = load_for_eval(weights, given)
            images = Inputs(data, settings, backbone.arch.in_chans, path).images
            extractor = FeatureExtractor(dist_ctx, backbone, Resources(), settings)
            picture = draw_feature_maps(extractor, images, kind, count, size or 2 * backbone.preprocessing.image_size)
        files.write_atomically(path, encode(picture, "PNG" if path.suffix.lower() == ".png" else "JPEG"))
    log.info("Wrote %s.", path)


def draw_crops(data: str, config: Config, count: int, output: Path) -> Image.Image:
    """Draw what training makes of `count` images."""
    check_image_settings(config)
    check_normalization_scale(config)
    dataset = Inputs(data, config.data, config.student.in_chans, output).images
    data_settings = measure_channel_statistics(dataset, config.student.in_chans, config.data)
    return samples.crop_grid(dataset, dataclasses.replace(config, data=data_settings), count)


def draw_feature_maps(extractor: FeatureExtractor, dataset: Dataset, kind: str, count: int, size: int) -> Image.Image:
    """Draw "pca" or "attention" for `count` images, with about `size` pixels a side."""
    indices = samples.evenly_spaced(len(dataset), count)
    decoded = samples.decode_readable(dataset, indices, extractor.decoding, size)
    images = [feature_maps.fit_to_patches(pixels, size, extractor.backbone.arch.patch_size) for pixels in decoded]
    if not images:
        raise UserError(f"None of the images taken from {dataset.description} can be read.")

    if kind == "pca":
        return image_grid(feature_maps.pca_rows(extractor, images))
    return image_grid([feature_maps.attention_row(extractor, pixels) for pixels in images])
