"""The backbones that an evaluation scores: the user's, and any baseline, prepared so that they compare fairly."""

import dataclasses
import logging
import math

from dinov2_win.data.channel_statistics import measure_value_range
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.errors import UserError
from dinov2_win.evaluation.options import EvaluateOptions, LogRegOptions, SegmentationOptions
from dinov2_win.evaluation.setup import load_for_eval
from dinov2_win.weights.backbone import BackboneWeights

log = logging.getLogger(__name__)


def load_model(options: EvaluateOptions) -> BackboneWeights:
    """Read `--weights`."""
    return _for_protocol(load_for_eval(options.weights, options.config, options.arch_overrides), options)


def load_baseline(options: EvaluateOptions) -> BackboneWeights | None:
    """Read `--baseline`, with its own image size."""
    if not options.baseline:
        return None
    try:
        baseline = load_for_eval(options.baseline, options.config, {})
    except UserError:  # The `student` settings describe the model, and the baseline only if it cannot do without.
        baseline = load_for_eval(options.baseline, options.config, options.arch_overrides)
    return _for_protocol(baseline, options)


def with_range_of(images: Dataset, backbone: BackboneWeights, options: EvaluateOptions) -> BackboneWeights:
    """Give a backbone that has never seen deep images one range for all of them, which its predictor then keeps."""
    preprocessing = backbone.preprocessing
    if preprocessing.value_range or preprocessing.stretch_each_image:
        return backbone
    value_range = measure_value_range(images, backbone.arch.in_chans, options.config.data)
    return dataclasses.replace(backbone, preprocessing=dataclasses.replace(preprocessing, value_range=value_range))


def warn_if_chosen_on(images: Dataset, name: str, backbone: BackboneWeights) -> None:
    """A run's best teacher is the best of several on its validation images, which these may be."""
    if images.fingerprint.listing in backbone.notes.get("history_key", ""):
        log.warning("%s was chosen as its run's best on these same images, which flatters its score a little.", name)


def with_pixels_of(backbone: BackboneWeights, baseline: BackboneWeights) -> BackboneWeights:
    """Return the baseline for the bands that `backbone` takes, and its range. It keeps its size and normalization."""
    channels = backbone.arch.in_chans
    if baseline.arch.in_chans != channels and {baseline.arch.in_chans, channels} != {1, 3}:
        log.info("Spreading the baseline's first layer over %d bands, as `train` would.", channels)
        spread = dataclasses.replace(baseline.with_channels(channels), preprocessing=backbone.preprocessing)
        return spread.with_eval_size(baseline.preprocessing.image_size, baseline.preprocessing.crop_fraction)
    # Deep images are stretched to 8 bits alike, unless the baseline was trained with a range of its own.
    own_range, models_range = baseline.preprocessing.value_range, backbone.preprocessing.value_range
    if own_range and list(own_range) != list(models_range or ()):
        log.warning("The two models stretch deep images differently. To see the same pixels, set data.value_range.")
    preprocessing = dataclasses.replace(baseline.preprocessing, value_range=own_range or models_range)
    return dataclasses.replace(baseline, preprocessing=preprocessing)


def at_size_of(backbone: BackboneWeights, baseline: BackboneWeights) -> BackboneWeights:
    """Return the baseline for the same crops at the same size."""
    size = backbone.preprocessing.image_size
    if size % baseline.arch.patch_size:
        common = math.lcm(baseline.arch.patch_size, backbone.arch.patch_size)
        raise UserError(
            f"Both models must see one size, and {size} pixels are no whole number of the baseline's patches. Pass "
            f"--image-size {max(round(size / common), 1) * common}."
        )
    return baseline.with_eval_size(size, backbone.preprocessing.crop_fraction)


def _for_protocol(backbone: BackboneWeights, options: EvaluateOptions) -> BackboneWeights:
    sees_whole_images = isinstance(options.protocol, LogRegOptions | SegmentationOptions)  # as in the original
    if sees_whole_images and not options.config.evaluation.crop_fraction:
        return backbone.with_eval_size(image_size=None, crop_fraction=1.0)
    return backbone
