"""What the `visualize` command does."""

import dataclasses
import logging
from argparse import Namespace
from typing import Any

from PIL import Image

from dinov2_win.config import Config
from dinov2_win.config.validation import check_image_settings
from dinov2_win.data.channel_statistics import measure_channel_statistics
from dinov2_win.data.specs import open_images
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation.features import FeatureExtractor, Resources
from dinov2_win.evaluation.setup import load_for_eval
from dinov2_win.system import files
from dinov2_win.visualization import feature_maps, samples
from dinov2_win.visualization.image_grids import encoded, image_grid, to_image

log = logging.getLogger(__name__)


def draw(dist_ctx: DistContext, args: Namespace, config: Config, arch_overrides: dict[str, Any]) -> None:
    path = files.full_path(args.output)
    image = _crops(args, config) if args.kind == "crops" else _patches(dist_ctx, args, config, arch_overrides)
    files.write_atomically(path, encoded(image, "PNG" if path.suffix.lower() == ".png" else "JPEG"))
    log.info("Wrote %s.", path)


def _crops(args: Namespace, config: Config) -> Image.Image:
    check_image_settings(config)
    dataset = open_images(args.data)
    config = dataclasses.replace(config, data=measure_channel_statistics(dataset, config.student.in_chans, config.data))
    return samples.crop_grid(dataset, config, args.count)


def _patches(dist_ctx: DistContext, args: Namespace, config: Config, arch_overrides: dict[str, Any]) -> Image.Image:
    dataset, backbone = open_images(args.data), load_for_eval(args.weights, config, arch_overrides)
    extractor, size = (
        FeatureExtractor(dist_ctx, backbone, Resources()),
        args.image_size or 2 * backbone.preprocessing.image_size,
    )
    sources = map(dataset.source, samples.evenly(len(dataset), args.count))
    decoded = samples.readable(sources, backbone.preprocessing.decoding(config.data.max_pixels), size)
    images = [feature_maps.fitted(pixels, size, backbone.arch.patch_size) for pixels in decoded]
    if not images:
        raise UserError(f"None of the images taken from {args.data} can be read.")
    if args.kind == "pca":
        return image_grid([list(map(to_image, images)), feature_maps.principal_components(extractor, images)])
    return image_grid([[to_image(pixels), *feature_maps.attention_maps(extractor, pixels)] for pixels in images])
