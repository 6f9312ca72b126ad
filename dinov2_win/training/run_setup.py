"""What happens before the first step: opening the data, finding a checkpoint, and resolving the settings."""

import dataclasses
import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from dinov2_win.config import OnResume, ResolvedConfig, flatten, keys_with, with_values
from dinov2_win.data.datasets import summary
from dinov2_win.data.datasets.dataset import Dataset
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

log = logging.getLogger(__name__)


@dataclass
class RunSetup:
    """Everything that a `Trainer` starts from."""

    config: ResolvedConfig
    folder: Path
    data: RunData
    data_facts: dict[str, list[str]]  # on the main rank: lines on what it holds
    settings_record: dict[str, Any]  # what checkpoints keep of the settings and the data, to check a later resume
    saved_values: dict[str, Any] | None  # the JSON part of the checkpoint to resume from, if there is one
    tensors: Mapping[str, Tensor]  # on the main rank: that checkpoint's tensors, or else any pretrained weights
    data_is_new: bool  # to this run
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
    as_first_release = resume.UNDERSTANDS_LAYOUTS not in record
    data_files = RunData.open(asked, record.get(resume.HOLDS_OUT, False), as_first_release)
    _check_machines_agree(dist_ctx, request, data_files.train, data_files.val)

    tensors: Mapping[str, Tensor]
    if saved_values is None:
        config, tensors, frozen_teacher, data = resolve_new_run(dist_ctx, request, data_files)
        if frozen_teacher:
            record["frozen_teacher"] = dataclasses.asdict(frozen_teacher)
        data_is_new = True
    else:
        data = data_files.cut(resume.with_fixed_settings(asked, record))
        data_changes = _data_changes(dist_ctx, record, folder, data.train)
        config = resume.resolve_resumed_run(request, record, saved_values["step"], data_changes)
        tensors = checkpoint.load_tensors() if checkpoint else {}
        data_is_new = bool(data_changes) and not request.eval_only  # An export leaves the run's record alone.
        frozen_teacher = FrozenTeacher.from_record(record["frozen_teacher"]) if "frozen_teacher" in record else None

    if has_overflowed:
        record[precision.OVERFLOWED] = True
    config = with_values(config, {precision.KEY: precision.resolve_precision(dist_ctx, asked.train.precision, record)})
    record[precision.DEVICE_TYPE] = dist_ctx.device.type

    data_facts = data.describe(config.student.in_chans) if dist_ctx.is_main else {}
    if data_is_new and dist_ctx.is_main:
        for role, lines in data_facts.items():
            log.info("%s: %s", role, "\n  ".join(lines))
        record["overlap"] = summary.report_duplicates(data_files.train, data_files.val)
    _introduce(config, data.train)
    run_id = record.get("run_id") or dist_ctx.broadcast_object(secrets.token_hex(8))
    record = record | {"settled": flatten(config), "run_id": run_id} | data_record.record(data.train)
    left_open = LeftOpen.of(asked, is_resumed=saved_values is not None)
    return RunSetup(
        config, folder, data, data_facts, record, saved_values, tensors, data_is_new, frozen_teacher, left_open
    )


def record_start(setup: RunSetup) -> None:
    """Write the settings and the image names to the run's folder. Call this once nothing can refuse the start."""
    run_folder.write_config(setup.folder, setup.config)
    names_file = setup.folder / run_folder.IMAGE_NAMES
    if setup.data_is_new or not names_file.exists():
        data_record.write_names(names_file, setup.data.train)


def _with_inherited_config(dist_ctx: DistContext, request: TrainRequest) -> TrainRequest:
    """Give a machine that lacks the config file the main rank's values, except for what either command line sets."""
    untyped = {key: value for key, value in flatten(request.config).items() if key not in request.cli_keys}
    from_main = dist_ctx.broadcast_object(untyped)
    if not request.inherits_config:
        return request
    inherited = {key: value for key, value in from_main.items() if key not in request.cli_keys}
    return dataclasses.replace(request, config=with_values(request.config, inherited))


def _data_changes(dist_ctx: DistContext, record: dict[str, Any], folder: Path, dataset: Dataset) -> list[str]:
    changes = []
    if dist_ctx.is_main:
        changes = data_record.describe_changes(record, folder / run_folder.IMAGE_NAMES, dataset)
    return dist_ctx.broadcast_object(changes)


def _check_machines_agree(
    dist_ctx: DistContext, request: TrainRequest, dataset: Dataset, val_dataset: Dataset | None
) -> None:
    """Refuse a job whose machines were given different settings or images."""
    read_by_main_rank = {"student.pretrained_weights", "distill.teacher"}
    may_differ = keys_with(OnResume.LOCAL) | read_by_main_rank
    inputs = {key: value for key, value in flatten(request.config).items() if key not in may_differ}
    inputs["--val-masks"] = bool(request.config.evaluation.masks_path)
    inputs["--stop-at"] = request.stop_at
    inputs["--eval-only"] = request.eval_only
    inputs["--accept-changed-data"] = request.accept_changed_data
    inputs["--data"] = str(dataset.fingerprint)
    inputs["--val-data"] = None if val_dataset is None else str(val_dataset.fingerprint)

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
