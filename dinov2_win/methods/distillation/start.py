"""What a new run takes from the model that it distills."""

import dataclasses
import logging
from collections.abc import Mapping

from dinov2_win.config import Config, with_values
from dinov2_win.errors import UserError
from dinov2_win.methods.frozen_teacher import FrozenTeacher
from dinov2_win.methods.start import Start, following, head_settings, start_from_weights, with_normalization_of
from dinov2_win.models.architecture import HeadShape
from dinov2_win.storage.backbone import BackboneWeights, Tensors
from dinov2_win.storage.foreign_weights import head_shapes
from dinov2_win.storage.reading import read_weights

FROZEN = "frozen"  # its prefix in a checkpoint

log = logging.getLogger(__name__)


def start_distilling(config: Config, cli_keys: frozenset[str]) -> Start:
    """Read `--teacher`, and any `--init`."""
    source = config.distill.teacher
    teacher = read_weights(source)
    config = _with_what_distillation_needs(teacher, config, cli_keys)

    wants_heads = config.student.keep_heads
    can_keep_heads = wants_heads and config.distill.loss == "dino"
    start = start_from_weights(with_values(config, {"student.keep_heads": can_keep_heads}), cli_keys)
    config = with_values(start.config, {"student.keep_heads": wants_heads})

    has_kept_heads = any(not name.startswith("backbone.") for name in start.tensors)
    config, frozen_teacher, tensors = _learn_from(teacher, config, cli_keys, has_kept_heads)
    return Start(config, start.tensors | tensors, {source: teacher} | start.models, dataclasses.asdict(frozen_teacher))


def _with_what_distillation_needs(teacher: BackboneWeights, config: Config, cli_keys: frozenset[str]) -> Config:
    """Choose the loss, and unless the user has chosen the student's channels, give it the teacher's."""
    source = config.distill.teacher
    if config.student.in_chans == 3 and "student.in_chans" not in cli_keys:
        config = following(source, {"student.in_chans": teacher.arch.in_chans}, config, cli_keys)
    if config.distill.loss == "dino" and not teacher.heads:
        raise UserError(f"{source} has no heads, which distill.loss=dino needs. Use distill.loss=features.")
    if config.distill.loss == "features" or not teacher.heads:
        log.info("Distilling the features of %s.", source)
        return with_values(config, {"distill.loss": "features", "crops.local_crops_number": 0})
    log.info("Distilling %s through its heads.", source)
    return with_values(config, {"distill.loss": "dino"})


def _learn_from(
    teacher: BackboneWeights, config: Config, cli_keys: frozenset[str], has_kept_heads: bool
) -> tuple[Config, FrozenTeacher, Tensors]:
    source = config.distill.teacher
    if config.student.in_chans == teacher.arch.in_chans:
        config = with_normalization_of(teacher, config)
    frozen, tensors = FrozenTeacher.of(teacher, source, config.student.in_chans)
    if config.distill.loss == "dino":
        frozen = dataclasses.replace(frozen, heads=head_shapes(teacher, source))
        tensors |= teacher.heads
        config = _with_prototypes_of(frozen.heads, config, cli_keys, has_kept_heads)
    return config, frozen, {f"{FROZEN}.{name}": tensor for name, tensor in tensors.items()}


def _with_prototypes_of(
    shapes: Mapping[str, HeadShape], config: Config, cli_keys: frozenset[str], has_kept_heads: bool
) -> Config:
    """The student's heads are its own, but each must score as many prototypes as the teacher's."""
    source = config.distill.teacher
    needed = {key: value for key, value in head_settings(shapes).items() if key.endswith(("prototypes", "head"))}
    if not config.ibot.loss_weight:
        needed = {key: value for key, value in needed.items() if key.startswith("dino.")}
    matching = following(source, needed, config, cli_keys)
    if has_kept_heads and matching.head_shapes != config.head_shapes:
        raise UserError(
            f"The heads of {config.student.pretrained_weights} score other prototypes than those of {source}, so they "
            "cannot be kept. Add student.keep_heads=false, or distill.loss=features."
        )
    return matching
