"""The settings that shape a run's result: fixed when it first starts, and held to on every machine and resume."""

import dataclasses
import logging
from typing import Any

from dinov2_win.config import Config, OnResume, ResolvedConfig, flatten, keys_with, resolve, with_values
from dinov2_win.config.first_presets import FIRST_PRESETS
from dinov2_win.config.schema import ARCHITECTURES
from dinov2_win.config.validation import check_image_settings
from dinov2_win.data.channel_statistics import measure_channel_statistics
from dinov2_win.data.dataset import Dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.training.request import TrainRequest
from dinov2_win.weights.backbone import BackboneWeights, Tensors
from dinov2_win.weights.locate import ARCH_OVERRIDE_KEYS
from dinov2_win.weights.reading import read_weights

log = logging.getLogger(__name__)

_INIT, _MICRO_BATCH, _GLOBAL_BATCH = "student.pretrained_weights", "train.batch_size_per_gpu", "train.global_batch_size"
_LOCAL = tuple(keys_with(OnResume.LOCAL))
_FREE = tuple(keys_with(OnResume.LOCAL, OnResume.FREE))


def check_machines_agree(dist_ctx: DistContext, request: TrainRequest, datasets: dict[str, Dataset]) -> None:
    ours = {key: value for key, value in flatten(request.config).items() if not key.startswith((*_LOCAL, _INIT))}
    ours |= {"--stop-at": request.stop_at, "--eval-only": request.eval_only}
    ours |= {"--accept-changed-data": request.accept_changed_data}
    ours |= {name: str(dataset.fingerprint) for name, dataset in datasets.items()}
    first, *others = dist_ctx.all_gather_object(ours)
    for rank, theirs in enumerate(others, 1):
        if keys := sorted(key for key in first | theirs if first.get(key) != theirs.get(key)):
            listing = "".join(
                f"\n  {key}: {first.get(key)} on rank 0, {theirs.get(key)} on rank {rank}" for key in keys
            )
            raise UserError(f"The machines differ in their config or data. Give each the same.{listing}")


def for_new_run(dist_ctx: DistContext, request: TrainRequest, dataset: Dataset) -> tuple[ResolvedConfig, Tensors]:
    """The config with nothing left open that shapes the result, and on the first rank any initial weights."""
    config, initial = request.config, {}
    if dist_ctx.is_main:
        backbone = None
        if config.student.pretrained_weights:
            arch_overrides = {
                key: getattr(config.student, key) for key in ARCH_OVERRIDE_KEYS if f"student.{key}" in request.cli_keys
            }
            backbone = read_weights(config.student.pretrained_weights, arch_overrides)
            config = _adopt(config, request.cli_keys, backbone)
        check_image_settings(config)
        if backbone:
            backbone = backbone.with_channels(config.student.in_chans).resized(config.crops.global_crops_size)
            initial = {f"backbone.{name}": tensor for name, tensor in backbone.tensors.items()}
        config = dataclasses.replace(
            config, data=measure_channel_statistics(dataset, config.student.in_chans, config.data)
        )
        config = resolve(config, ranks=dist_ctx.size, dataset_size=len(dataset))
    return _on_this_machine(request.config, dist_ctx.broadcast_object(flatten(config))), initial


def record(request: TrainRequest, config: Config, saved: dict[str, Any] | None) -> dict[str, Any]:
    """What a checkpoint keeps for `for_resume`. What was asked stays as it was at the run's first start."""
    first_start = {"asked": flatten(request.config), "preset": request.preset, "typed": sorted(request.cli_keys)}
    return (saved or first_start) | {"settled": flatten(config)}


def for_resume(request: TrainRequest, saved: dict[str, Any], data_changes: list[str]) -> ResolvedConfig:
    """The saved run's config, with this start's choices of speed and reporting. Any other change is refused."""
    asked, settled = _with_current_keys(saved["asked"]), _with_current_keys(saved["settled"])
    now = flatten(request.config)
    from_preset = _keys_from_preset(request, saved, asked)
    outdated = {key: asked[key] for key in sorted(from_preset) if now[key] != asked[key]}
    now |= outdated
    fixed = {key: value for key, value in settled.items() if not key.startswith(_FREE)}
    changed = {key for key in fixed if now[key] not in (asked[key], settled[key])}
    changed -= {key for key in (_INIT, _GLOBAL_BATCH) if not now[key]}
    size = now[_MICRO_BATCH]
    if size <= asked[_MICRO_BATCH] and settled[_GLOBAL_BATCH] % size == 0:
        changed.discard(_MICRO_BATCH)
    listing = [f"{key}: was {asked[key]!r}, now {now[key]!r}" for key in sorted(changed)]
    if listing or (data_changes and not request.accept_changed_data):
        raise _refusal(request, listing, data_changes)
    if outdated:
        kept = ", ".join(f"{key}={value}" for key, value in outdated.items())
        log.info("The preset %s has changed since this run began. The run keeps its own %s.", request.preset, kept)
    if data_changes:
        log.warning("Going on with the changed data: %s.", "; ".join(data_changes))
    if size != settled[_MICRO_BATCH]:
        log.warning(
            "Micro-batches were %d images and are now %d. The global batch, the rates and the order of the images "
            "stay. KoLeo compares within a micro-batch, and crops and masks are drawn anew, so the result differs a "
            "little from the original run's.",
            settled[_MICRO_BATCH],
            size,
        )
    config = with_values(request.config, outdated | fixed | {_MICRO_BATCH: size})
    check_image_settings(config)
    return resolve(config)


def _with_current_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """A key that is newer than the checkpoint gets its default, which therefore must keep the old behavior."""
    return {key: stored.get(key, default) for key, default in flatten(Config()).items()}


def _keys_from_preset(request: TrainRequest, saved: dict[str, Any], asked: dict[str, Any]) -> set[str]:
    """The keys that both the run's first command and this one leave to the same shipped preset."""
    keys: set[str] = set()
    if "preset" not in saved and request.preset in FIRST_PRESETS:
        preset = _with_current_keys(FIRST_PRESETS[request.preset])
        keys = {key for key, value in preset.items() if asked[key] == value}
    elif request.preset and saved.get("preset") == request.preset:
        keys = asked.keys() - saved["typed"]
    return keys - request.cli_keys - set(_LOCAL)


def _refusal(request: TrainRequest, setting_changes: list[str], data_changes: list[str]) -> UserError:
    differences = [*setting_changes, *(f"the data: {change}" for change in data_changes)]
    advice = "Restore these to resume it."
    if data_changes:
        advice += " To go on with the images as they are now, pass --accept-changed-data."
    return UserError(
        f"{request.config.train.output_dir} holds a run that differs from this one:\n  "
        + "\n  ".join(differences)
        + f"\n{advice} For a new run, choose another --output-dir, where --init can start from this one's weights, "
        + "or pass --no-resume."
    )


def _on_this_machine(own: Config, first: dict[str, Any]) -> ResolvedConfig:
    return resolve(with_values(own, {key: value for key, value in first.items() if not key.startswith(_LOCAL)}))


def _adopt(config: Config, cli_keys: frozenset[str], backbone: BackboneWeights) -> Config:
    """The file's architecture wins over a preset's. Only the number of channels can be adapted."""
    asked, found = (dataclasses.asdict(arch) for arch in (config.architecture, backbone.arch))
    del found["image_size"]
    if "student.in_chans" in cli_keys or config.student.in_chans != 3:
        del found["in_chans"]
    if asked["layerscale"] and found["layerscale"]:  # only an initial value
        del found["layerscale"]
    if "student.arch" in cli_keys:
        cli_keys |= {"student.embed_dim", "student.depth", "student.num_heads"}
    changes = {f"student.{key}": value for key, value in found.items() if value != asked[key]}
    source = config.student.pretrained_weights
    if conflicts := [f"{key}={value}" for key, value in changes.items() if key in cli_keys]:
        raise UserError(f"{source} has {', '.join(conflicts)}, which the command line contradicts. Leave that out.")
    if changes:
        log.info("Following %s: %s.", source, ", ".join(f"{key}={value}" for key, value in changes.items()))
    sizes = (found["embed_dim"], found["depth"], found["num_heads"])
    changes["student.arch"] = next(
        (name for name, usual in ARCHITECTURES.items() if usual == sizes), config.student.arch
    )
    if found.get("in_chans", asked["in_chans"]) == backbone.arch.in_chans:
        for key in ("mean", "std", "value_range"):
            if getattr(config.data, key) is None and (values := getattr(backbone.preprocessing, key)):
                changes[f"data.{key}"] = list(values)
    return with_values(config, changes)
