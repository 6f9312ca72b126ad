"""What the `visualize` command does: draw one picture, and write it."""

import dataclasses
import logging
from pathlib import Path

from PIL import Image

from dinov2_win.config.validation import check_image_settings, check_normalization_scale
from dinov2_win.data.channel_statistics import measure_channel_statistics
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation.features import FeatureExtractor, Resources
from dinov2_win.evaluation.inputs import Inputs
from dinov2_win.evaluation.setup import load_for_eval
from dinov2_win.system import files
from dinov2_win.visualization import feature_maps, samples
from dinov2_win.visualization.image_grids import encode, image_grid
from dinov2_win.visualization.options import VisualizeOptions

log = logging.getLogger(__name__)


def write_picture(dist_ctx: DistContext, options: VisualizeOptions, path: Path) -> None:
    """Draw the picture that `options` describes, in the format that the suffix of `path` names."""
    picture = _draw_crops(options) if options.kind == "crops" else _draw_feature_maps(dist_ctx, options)
    file_format = "PNG" if path.suffix.lower() == ".png" else "JPEG"
    files.write_atomically(path, encode(picture, file_format))
    log.info("Wrote %s.", path)


def _open_images(options: VisualizeOptions, channels: int) -> Dataset:
    return Inputs(options.data, options.config.data, channels, files.full_path(options.output)).images


def _draw_crops(options: VisualizeOptions) -> Image.Image:
    config = options.config
    check_image_settings(config)
    check_normalization_scale(config)
    dataset = _open_images(options, config.student.in_chans)
    data_settings = measure_channel_statistics(dataset, config.student.in_chans, config.data)
    return samples.crop_grid(dataset, dataclasses.replace(config, data=data_settings), options.count)


def _draw_feature_maps(dist_ctx: DistContext, options: VisualizeOptions) -> Image.Image:
    backbone = load_for_eval(options.weights, options.config, options.arch_overrides)
    dataset = _open_images(options, backbone.arch.in_chans)
    extractor = FeatureExtractor(dist_ctx, backbone, Resources())

    size = options.image_size or 2 * backbone.preprocessing.image_size
    decoding = backbone.preprocessing.decoding(options.config.data.max_pixels)
    indices = samples.evenly_spaced(len(dataset), options.count)
    decoded = samples.decode_readable(dataset, indices, decoding, size)
    images = [feature_maps.fit_to_patches(pixels, size, backbone.arch.patch_size) for pixels in decoded]
    if not images:
        raise UserError(f"None of the images taken from {options.data} can be read.")

    if options.kind == "pca":
        return image_grid(feature_maps.pca_rows(extractor, images))
    return image_grid([feature_maps.attention_row(extractor, pixels) for pixels in images])
