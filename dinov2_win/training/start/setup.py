"""What happens before the first step: opening the data, finding a checkpoint, and resolving the settings."""

import dataclasses
import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dinov2_win.config import Config, OnResume, ResolvedConfig, flatten, keys_with, resolve, with_values
from dinov2_win.config.inheritance import FILTERS, inheriting
from dinov2_win.config.schema import WEIGHTS_KEYS
from dinov2_win.data.channel_statistics import measure_channel_statistics
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.manifest.account import Account, announce
from dinov2_win.data.manifest.manifest import Manifest
from dinov2_win.data.manifest.memory import Choice, RunMemory
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.methods import method_class
from dinov2_win.methods.schedules import warmup_outlasts_the_run
from dinov2_win.methods.start import Start
from dinov2_win.parallel.planner.card_choice import LeftOpen
from dinov2_win.storage import checkpoints, licenses, lineage, migrations, run_folder
from dinov2_win.storage.backbone import BackboneWeights, Tensors
from dinov2_win.system import files, logs
from dinov2_win.training.start import resume, run_data
from dinov2_win.training.start.run_data import RunData, RunRequest

log = logging.getLogger(__name__)

_GLOBAL_BATCH = "train.global_batch_size"


@dataclass
class RunSetup:
    """Everything that a `Trainer` starts from."""

    config: ResolvedConfig
    folder: Path
    data: RunData
    account: Account  # on the main rank
    settings_record: dict[str, Any]  # what checkpoints keep of the settings and the data, to check a later resume
    saved_values: dict[str, Any] | None  # the JSON part of the checkpoint to resume from, if there is one
    tensors: Mapping[str, Tensor]  # on the main rank: that checkpoint's tensors, or else any pretrained weights
    seen_before: np.ndarray | None  # if the run's memory is to be written: the files that its weights have seen so far
    start: BackboneWeights | None  # on the main rank of a new run: the weights of `--init`, as they were read
    left_open: LeftOpen

    @property
    def run_id(self) -> str:
        """A random name that the run's weights carry, by which an export knows an earlier one of the same run."""
        return self.settings_record["run_id"]

    @property
    def method_record(self) -> dict[str, Any]:
        """What the method has noted at the run's first start."""
        return self.settings_record[resume.METHOD]

    @property
    def scoring_precision(self) -> str:
        """Scores are taken as `evaluate` would take them, unless the run has had to give up fp16."""
        follows_the_cards = self.left_open.precision and resume.AVOIDS_FP16 not in self.settings_record
        return "auto" if follows_the_cards else self.config.train.precision


def set_up_run(dist_ctx: DistContext, request: RunRequest, has_overflowed: bool = False) -> RunSetup:
    """Resume from the newest intact checkpoint in the output folder, or else begin a new run.

    With `has_overflowed`, the run gives up fp16 for good.
    """
    request = _with_inherited_config(dist_ctx, request)
    asked = request.config
    folder = files.writable_folder(asked.train.output_dir)
    with files.best_effort("open the log file"):
        logs.log_to_folder(folder, dist_ctx.rank)
    checkpoint = checkpoints.newest(folder / run_folder.CHECKPOINTS) if dist_ctx.is_main else None
    saved_values = dist_ctx.broadcast_object(checkpoint.state if checkpoint else None)
    record = saved_values["settings"] if saved_values else resume.record_of_first_start(request)
    _check_machines_agree(dist_ctx, _settings_to_compare(request))

    tensors: Mapping[str, Tensor]
    start = None
    if saved_values is None:
        config, tensors, entries, data, seen, start = resolve_new_run(dist_ctx, request, record[resume.HOLDS_OUT])
        record |= entries
        values = flatten(config)
        record[resume.INHERITED_FILTERS] = {key: values[key] for key in FILTERS if key not in request.given}
        needs_memory = True
    else:
        filters = {key: value for key, value in record[resume.INHERITED_FILTERS].items() if key not in request.given}
        request = dataclasses.replace(request, config=with_values(asked, filters))
        data, data_changes, memory = _open_data_again(dist_ctx, request, record, folder)
        config = resume.resolve_resumed_run(request, record, saved_values["step"], data_changes)
        tensors = checkpoint.load_tensors() if checkpoint else {}
        seen = memory.seen if memory else np.zeros(0, np.uint64)
        needs_memory = (bool(data_changes) or not memory) and not request.eval_only  # An export changes no record.
    images = {"--data": data.train, "--val-data": data.val}
    _check_machines_agree(dist_ctx, {flag: own and str(own.fingerprint) for flag, own in images.items()})

    if has_overflowed:
        record[resume.AVOIDS_FP16] = True
    config = with_values(config, {resume.PRECISION: resume.resolve_precision(dist_ctx, asked.train.precision, record)})
    record[resume.DEVICE_TYPE] = dist_ctx.device.type

    account = data.account(config.student.in_chans) if dist_ctx.is_main else {}
    announce(account)
    _introduce(config, data.train)
    run_id = record.get("run_id") or dist_ctx.broadcast_object(secrets.token_hex(8))
    record = record | {"settled": flatten(config), "run_id": run_id}
    record["fingerprint"] = dataclasses.asdict(data.train.fingerprint)
    return RunSetup(
        config=config,
        folder=folder,
        data=data,
        account=account,
        settings_record=record,
        saved_values=saved_values,
        tensors=tensors,
        seen_before=seen if needs_memory else None,
        start=start,
        left_open=LeftOpen.of(asked, is_resumed=saved_values is not None),
    )


def record_start(setup: RunSetup) -> None:
    """Write the settings and the manifest to the run's folder. Call this once nothing can refuse the start."""
    config = setup.config
    run_folder.write_config(setup.folder, config)
    licenses.leave_notices(config.student.licenses, setup.folder)
    if setup.seen_before is not None:
        run_data.write_memory(setup.folder, setup.run_id, setup.data, setup.seen_before)
        run_data.write_manifest(setup.folder, setup.data, config.train.dataset_path, config.evaluation.dataset_path)


def _open_data_again(
    dist_ctx: DistContext, request: RunRequest, record: dict[str, Any], folder: Path
) -> tuple[RunData, list[str], RunMemory | None]:
    """Return a resumed run's data as it chose that when it began, how that has changed, and the run's memory."""
    memory = dist_ctx.broadcast_object(RunMemory.read(folder, record.get("run_id")) if dist_ctx.is_main else None)
    choice = None

    def recall(manifest: Manifest) -> Choice | None:
        nonlocal choice
        if dist_ctx.is_main:
            choice = migrations.recall_choice(record, folder, manifest, request.accept_changed_data)
        choice = memory.choice if memory else dist_ctx.broadcast_object(choice)
        return choice

    config = resume.with_fixed_settings(request.config, record)
    if request.open_data:
        data, choice = request.open_data(), memory and memory.choice
    else:
        data = RunData.open(config, record[resume.HOLDS_OUT], request.given, memory and memory.seen, recall)
    return data, dist_ctx.broadcast_object(run_data.describe_changes(record, choice, data)), memory


def _with_inherited_config(dist_ctx: DistContext, request: RunRequest) -> RunRequest:
    """Give a machine that lacks the config file the main rank's values, except for what either command line sets."""
    untyped = {key: value for key, value in flatten(request.config).items() if key not in request.cli_keys}
    from_main = dist_ctx.broadcast_object(untyped)
    if not request.inherits_config:
        return request
    inherited = {key: value for key, value in from_main.items() if key not in request.cli_keys}
    return dataclasses.replace(request, config=with_values(request.config, inherited))


def _settings_to_compare(request: RunRequest) -> dict[str, Any]:
    may_differ = {*keys_with(OnResume.LOCAL), *WEIGHTS_KEYS}
    inputs = {key: value for key, value in flatten(request.config).items() if key not in may_differ}
    inputs["--val-masks"] = bool(request.config.evaluation.masks_path)
    inputs["--stop-at"] = request.stop_at
    inputs["--eval-only"] = request.eval_only
    inputs["--accept-changed-data"] = request.accept_changed_data
    return inputs


def _check_machines_agree(dist_ctx: DistContext, inputs: dict[str, Any]) -> None:
    """Refuse a job whose machines were given different settings or images."""
    main, *others = dist_ctx.all_gather_object(inputs)
    for rank, other in enumerate(others, start=1):
        differences = [
            f"\n  {key}: {main.get(key)} on rank 0, {other.get(key)} on rank {rank}"
            for key in sorted(main | other)
            if main.get(key) != other.get(key)
        ]
        if differences:
            raise UserError("The machines differ in their config or data. Give each the same." + "".join(differences))


def _introduce(config: ResolvedConfig, dataset: Dataset) -> None:
    log.info(
        "Training on %s: %d steps of %d images (%d x %d) make %.1f passes over its %d images.",
        dataset.description,
        config.total_steps,
        config.global_batch,
        config.micro_batches,
        config.train.batch_size_per_gpu,
        config.total_steps * config.global_batch / len(dataset),
        len(dataset),
    )


class NewRun(NamedTuple):
    """What a run starts from."""

    config: ResolvedConfig  # with nothing left open that shapes the result
    tensors: Tensors  # on the main rank: any weights that are not drawn at random
    record: dict[str, Any]  # entries for the run's record
    data: RunData
    seen: np.ndarray  # the keys of the files that the weights that it has read have trained on
    start: BackboneWeights | None  # on the main rank: the weights of `--init`, as they were read


def resolve_new_run(dist_ctx: DistContext, request: RunRequest, holds_out: bool = False) -> NewRun:
    """Let the main rank read the weights and measure the images, and tell the others what follows from them."""
    method = method_class(request.config)
    initial = method.start(request.config, request.cli_keys) if dist_ctx.is_main else Start(request.config)
    config, models = initial.config, initial.models
    source = config.student.pretrained_weights
    start = models.get(source)
    if start:
        config = inheriting(config, lineage.passed_on(source, start), request.given, source)
    licensed = {name for model in models.values() for name in model.licenses}
    config = with_values(config, {"student.licenses": sorted(licensed)})
    config = _as_on_the_main_rank(dist_ctx, config)
    seen = dist_ctx.broadcast_object(lineage.seen_by(models, warns=bool(config.evaluation.dataset_path)))

    data = request.open_data() if request.open_data else RunData.open(config, holds_out, request.given, seen)
    if dist_ctx.is_main:
        data_settings = measure_channel_statistics(data.train, config.student.in_chans, config.data)
        config = dataclasses.replace(config, data=data_settings)
    config = _as_on_the_main_rank(dist_ctx, config)
    if request.preset and _GLOBAL_BATCH not in request.cli_keys:
        config = _with_work_for_all(config, dist_ctx.size)
    resolved = resolve(config, ranks=dist_ctx.size, dataset_size=len(data.train))
    if warmup_outlasts_the_run(resolved):
        log.warning(
            "The warm-up (optim.warmup_epochs) lasts to the end of the run (optim.epochs), so the learning rate will "
            "never reach its peak."
        )

    classes = {"classes": data.train.classes} if method.batch_spec(config).has_labels else {}
    record: dict[str, Any] = {resume.METHOD: initial.record | classes}
    if not initial.fits_fp16:
        record[resume.AVOIDS_FP16] = True
    return NewRun(resolved, initial.tensors, dist_ctx.broadcast_object(record), data, seen, start)


def _with_work_for_all(config: Config, ranks: int) -> Config:
    """Let a preset's step grow if the user has asked for more ranks than it has micro-batches."""
    least = ranks * config.train.batch_size_per_gpu
    global_batch = config.train.global_batch_size
    if global_batch is None or global_batch >= least:
        return config
    log.warning("The preset's step of %d images has no work for %d ranks, so it takes %d.", global_batch, ranks, least)
    return with_values(config, {_GLOBAL_BATCH: least})


def _as_on_the_main_rank(dist_ctx: DistContext, config: Config) -> Config:
    """The main rank decides for all, except for the settings that belong to each machine."""
    main_values = dist_ctx.broadcast_object(flatten(config))
    local_keys = keys_with(OnResume.LOCAL)
    return with_values(config, {key: value for key, value in main_values.items() if key not in local_keys})
