"""What happens before the first step: opening the data, finding a checkpoint, and resolving the settings."""

import dataclasses
import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dinov2_win import migrations
from dinov2_win.config import OnResume, ResolvedConfig, flatten, keys_with, with_values
from dinov2_win.config.inheritance import FILTERS
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.manifest.account import Account, announce
from dinov2_win.data.manifest.manifest import Manifest
from dinov2_win.data.manifest.memory import Choice, RunMemory
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.method.frozen_teacher import FrozenTeacher
from dinov2_win.system import files, logs
from dinov2_win.training import data_record, precision, resume, run_folder
from dinov2_win.training.card_choice import LeftOpen
from dinov2_win.training.new_run import resolve_new_run
from dinov2_win.training.request import TrainRequest
from dinov2_win.training.run_data import RunData
from dinov2_win.weights import checkpoints
from dinov2_win.weights.backbone import BackboneWeights

log = logging.getLogger(__name__)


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
    frozen_teacher: FrozenTeacher | None  # for distillation
    left_open: LeftOpen

    @property
    def run_id(self) -> str:
        """A random name that the run's weights carry, by which an export knows an earlier one of the same run."""
        return self.settings_record["run_id"]

    @property
    def scoring_precision(self) -> str:
        """Scores are taken as `evaluate` would take them, unless the run has had to give up fp16."""
        follows_the_cards = self.left_open.precision and precision.OVERFLOWED not in self.settings_record
        return "auto" if follows_the_cards else self.config.train.precision


def set_up_run(dist_ctx: DistContext, request: TrainRequest, has_overflowed: bool = False) -> RunSetup:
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
        config, tensors, frozen_teacher, data, seen, start = resolve_new_run(
            dist_ctx, request, record[resume.HOLDS_OUT]
        )
        if frozen_teacher:
            record["frozen_teacher"] = dataclasses.asdict(frozen_teacher)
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
        frozen_teacher = FrozenTeacher.from_record(record["frozen_teacher"]) if "frozen_teacher" in record else None
    images = {"--data": data.train, "--val-data": data.val}
    _check_machines_agree(dist_ctx, {flag: own and str(own.fingerprint) for flag, own in images.items()})

    if has_overflowed:
        record[precision.OVERFLOWED] = True
    config = with_values(config, {precision.KEY: precision.resolve_precision(dist_ctx, asked.train.precision, record)})
    record[precision.DEVICE_TYPE] = dist_ctx.device.type

    account = data.account(config.student.in_chans) if dist_ctx.is_main else {}
    announce(account)
    _introduce(config, data.train)
    run_id = record.get("run_id") or dist_ctx.broadcast_object(secrets.token_hex(8))
    record = record | {"settled": flatten(config), "run_id": run_id} | data_record.record(data)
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
        frozen_teacher=frozen_teacher,
        left_open=LeftOpen.of(asked, is_resumed=saved_values is not None),
    )


def record_start(setup: RunSetup) -> None:
    """Write the settings and the manifest to the run's folder. Call this once nothing can refuse the start."""
    config = setup.config
    run_folder.write_config(setup.folder, config)
    if setup.seen_before is not None:
        data_record.write_memory(setup.folder, setup.run_id, setup.data, setup.seen_before)
        data_record.write_manifest(setup.folder, setup.data, config.train.dataset_path, config.evaluation.dataset_path)


def _open_data_again(
    dist_ctx: DistContext, request: TrainRequest, record: dict[str, Any], folder: Path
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
    data = RunData.open(config, record[resume.HOLDS_OUT], request.given, memory and memory.seen, recall)
    return data, dist_ctx.broadcast_object(data_record.describe_changes(record, choice, data)), memory


def _with_inherited_config(dist_ctx: DistContext, request: TrainRequest) -> TrainRequest:
    """Give a machine that lacks the config file the main rank's values, except for what either command line sets."""
    untyped = {key: value for key, value in flatten(request.config).items() if key not in request.cli_keys}
    from_main = dist_ctx.broadcast_object(untyped)
    if not request.inherits_config:
        return request
    inherited = {key: value for key, value in from_main.items() if key not in request.cli_keys}
    return dataclasses.replace(request, config=with_values(request.config, inherited))


def _settings_to_compare(request: TrainRequest) -> dict[str, Any]:
    read_by_main_rank = {"student.pretrained_weights", "distill.teacher"}
    may_differ = keys_with(OnResume.LOCAL) | read_by_main_rank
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
