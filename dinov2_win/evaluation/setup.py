"""The backbones that a command works on: with the user's settings, and any baseline prepared to compare fairly."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Collection
from typing import TypeVar

import torch

from dinov2_win.config import Config
from dinov2_win.config.inheritance import Given, inheriting
from dinov2_win.config.schema import Data
from dinov2_win.config.validation import check_channel_settings, check_normalization_scale
from dinov2_win.data.channel_statistics import measure_value_range
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import RunError, UserError
from dinov2_win.evaluation import card_choice
from dinov2_win.evaluation.features import Resources
from dinov2_win.evaluation.probes.base import Probe
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.storage.lineage import passed_on
from dinov2_win.storage.reading import read_weights
from dinov2_win.system import explanations, hardware

log = logging.getLogger(__name__)

T = TypeVar("T")


def load_for_eval(weights: str, given: Given) -> BackboneWeights:
    """Read `weights`, `with_image_settings`. A model for three bands is spread over any others that are asked for."""
    backbone = read_weights(weights, given.arch_overrides)
    channels = given.config.student.in_chans
    if "student.in_chans" in given.keys and channels not in (1, 3) and backbone.arch.in_chans == 3:
        log.info("Spreading the first layer of %s over %d bands, as `train` would.", weights, channels)
        usual = Preprocessing.usual(backbone.arch.image_size, backbone.arch.patch_size, channels)
        view = dataclasses.replace(backbone.preprocessing, mean=usual.mean, std=usual.std, value_range=None)
        backbone = dataclasses.replace(backbone.with_channels(channels), preprocessing=view)
    return with_image_settings(backbone, given.config)


def with_inherited(given: Given, weights: str, backbone: BackboneWeights, keys: Collection[str]) -> Config:
    """Return the config with those of `keys` that the weights pass on, and that the user has not given."""
    stored = {key: value for key, value in passed_on(weights, backbone).items() if key in keys}
    return inheriting(given.config, stored, given.keys, weights)


def with_image_settings(backbone: BackboneWeights, config: Config) -> BackboneWeights:
    """Where `config` has an image size or a normalization, let that replace the stored one."""
    backbone = backbone.with_eval_size(config.evaluation.image_size, config.evaluation.crop_fraction)

    check_channel_settings(config, backbone.arch.in_chans)
    check_normalization_scale(config)
    preprocessing = backbone.preprocessing.with_settings(config.data)
    squeezes = config.evaluation.squeeze
    if squeezes is None:
        squeezes = preprocessing.squeezes and not config.evaluation.crop_fraction
    return dataclasses.replace(backbone, preprocessing=dataclasses.replace(preprocessing, squeezes=squeezes))


def within_free_memory(entry: Callable[..., T]) -> Callable[..., T]:
    """Hold a rank's work to the video memory that is free, as training does, and explain it if that is too little.

    Unless the user has chosen the cards, the launcher starts the work again without one that does harm.
    """

    @functools.wraps(entry)
    def limited(dist_ctx: DistContext, *arguments: object) -> T:
        budget = hardware.free_memory(dist_ctx.device, dist_ctx.device_ranks, dist_ctx.local_size)
        hardware.cap_allocator(dist_ctx.device, budget)
        may_leave_out_cards = dist_ctx.may_leave_out_cards and dist_ctx.size > 1
        budgets = dist_ctx.all_gather_object(budget)
        try:
            if may_leave_out_cards:
                card_choice.review_cards(dist_ctx, budgets)
            return entry(dist_ctx, *arguments)
        except (torch.OutOfMemoryError, RunError) as error:  # `failing_together` passes on only an error's text.
            if not explanations.is_out_of_memory(str(error)):
                raise
            if may_leave_out_cards:
                card_choice.leave_out_smallest_card(budgets)
            raise RunError(
                f"A card ran out of memory, of which {budget / hardware.GIB:.1f} GiB could be used here. Close other "
                "programs that use it, lower --batch-size or the image size, or pass --device cpu."
                f"{hardware.commit_advice(budget)}"
            ) from error

    return limited


def resources_for(dist_ctx: DistContext, config: Config, batch_size: int | None) -> Resources:
    """Choose the precision, batch size and number of workers for computing features. Every rank must call this."""
    return Resources(
        dtype=hardware.DTYPES[dist_ctx.precision(config.train.precision)],
        batch_size=batch_size or Resources.batch_size,
        workers=dist_ctx.workers(config.train.num_workers),
        caches_features=True,
    )


def load_model(name: str, given: Given, probe: Probe) -> BackboneWeights:
    """Read `--weights`, with the view of an image that the probe has."""
    backbone = load_for_eval(name, given)
    if probe.sees_whole_images and not given.config.evaluation.crop_fraction:
        return backbone.with_eval_size(image_size=None, crop_fraction=1.0)
    return backbone


def load_baseline(name: str, given: Given, probe: Probe) -> BackboneWeights:
    """Do the same for `--baseline`. The `student` settings describe it only if it cannot do without."""
    try:
        return load_model(name, Given(given.config), probe)
    except UserError:
        return load_model(name, given, probe)


def with_range_of(images: Dataset, backbone: BackboneWeights, settings: Data) -> BackboneWeights:
    """Give a backbone that has never seen deep images one range for all of them, which its predictor then keeps."""
    preprocessing = backbone.preprocessing
    if preprocessing.knows_deep_images:
        return backbone
    value_range = measure_value_range(images, backbone.arch.in_chans, settings)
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
    view = dataclasses.replace(baseline.preprocessing, squeezes=backbone.preprocessing.squeezes)
    return dataclasses.replace(baseline, preprocessing=view).with_eval_size(size, backbone.preprocessing.crop_fraction)
