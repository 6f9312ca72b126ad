"""The training loop: step, measure, log and save, until the run is complete or is told to stop."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from dinov2_win.data.loading.corrupt_images import CorruptImageReport
from dinov2_win.distributed.context import DistContext
from dinov2_win.parallel.planner.planner import Planner
from dinov2_win.reports.page import describe_hardware
from dinov2_win.reports.report import Report
from dinov2_win.storage import run_folder
from dinov2_win.storage.exports.writing import write_teacher
from dinov2_win.storage.locate import TEACHER_FILE
from dinov2_win.storage.run_status import read_rows
from dinov2_win.system import drives, files, hardware, logs, waiting
from dinov2_win.training import train_state
from dinov2_win.training.checkpointer import Checkpointer
from dinov2_win.training.loss_scaler import Fp16Overflow
from dinov2_win.training.metrics import MetricsLogger, build_sinks
from dinov2_win.training.progress import Progress
from dinov2_win.training.start.resume import CompleteOnOtherData
from dinov2_win.training.start.run_data import Ending, RunRequest
from dinov2_win.training.start.setup import RunSetup, record_start, set_up_run
from dinov2_win.training.step_runner import StepRunner, StoppedBetweenSteps
from dinov2_win.training.train_step import TrainStep
from dinov2_win.training.validation.validator import Validator

log = logging.getLogger(__name__)


def train(dist_ctx: DistContext, request: RunRequest) -> Ending:
    """Do one rank's part of the `train` command."""
    try:
        return _start(dist_ctx, request)
    except CompleteOnOtherData as notice:
        log.warning("%s", notice)
        return Ending.COMPLETE
    except Fp16Overflow as overflow:
        log.warning("%s The run repeats that step in a precision with a wider range, and keeps to it.", overflow)
    hardware.release_memory(dist_ctx.device)
    return _start(dist_ctx, request, has_overflowed=True)


def _start(dist_ctx: DistContext, request: RunRequest, has_overflowed: bool = False) -> Ending:
    with contextlib.ExitStack() as stack:
        warnings = stack.enter_context(logs.collecting_warnings("data", "evaluation", "storage.lineage"))
        trainer = Trainer(dist_ctx, set_up_run(dist_ctx, request, has_overflowed), warnings)
        stack.enter_context(trainer.metrics)
        if request.eval_only:
            trainer.export_teacher(trainer.folder / "eval" / f"manual_{trainer.step}" / TEACHER_FILE)
            return Ending.COMPLETE
        return trainer.train(request.stop_at)


class Trainer:
    """A run, fresh or resumed. All ranks make the same calls, and only the main rank touches the run's files."""

    def __init__(self, dist_ctx: DistContext, setup: RunSetup, warnings: list[str]) -> None:
        """`warnings` gathers what bears on the run's scores, for its report."""
        config = setup.config
        self.dist_ctx = dist_ctx
        self.config = config
        self.folder = setup.folder
        self.dataset = setup.data.train
        self.run_id = setup.run_id
        self.settings_record = setup.settings_record
        self.corrupt_images = CorruptImageReport(len(setup.data.train), config.data.max_damaged_fraction)
        facts = setup.account | {"Hardware": describe_hardware(dist_ctx)}
        self.report = Report(
            self.folder / run_folder.REPORT, self.folder / run_folder.PICTURES, config, self.dataset, facts, warnings
        )

        plan = Planner(dist_ctx, config, setup.method_record).plan(setup.left_open)
        self.train_step = TrainStep(dist_ctx, config, plan, setup.method_record)
        self.validator = Validator(dist_ctx, setup, self.train_step.method, self.report, self.corrupt_images)
        if setup.saved_values:
            train_state.restore(self.train_step, setup.saved_values, setup.tensors)
            self.validator.load_state_dict(setup.saved_values["histories"])
            log.info("Resuming at step %d.", self.step)
        else:
            train_state.initialize(self.train_step, setup.tensors)
        self.validator.find_best_teacher()
        # Other validation images have no scores until a step is taken, so a new report would lack the verdict.
        saved_histories = setup.saved_values["histories"] if setup.saved_values else {}
        self._has_new_history = len(self.validator.state_dict()) > len(saved_histories)
        self._first_step = self.step

        self.checkpointer = Checkpointer(dist_ctx, self.folder / run_folder.CHECKPOINTS, config, self.step)
        sinks = build_sinks(config, self.folder, self.run_id, self.step) if dist_ctx.is_main else []
        self.metrics = MetricsLogger(sinks)
        if dist_ctx.is_main:
            record_start(setup)

    @property
    def step(self) -> int:
        """The number of steps taken so far."""
        return self.train_step.steps_done

    def train(self, stop_at: int | None) -> Ending:
        """Train to the end, or pause at step `stop_at`."""
        total_steps = self.config.total_steps
        last_step = min(stop_at or total_steps, total_steps)
        interrupted = False
        try:
            if self.step < last_step:
                interrupted = self._loop(last_step)
        except Fp16Overflow:
            self._save_before_failing()
            raise
        except StoppedBetweenSteps as stop:
            self._save_before_failing()
            interrupted = any(self.dist_ctx.all_gather_object(waiting.stop_requested.is_set()))
            if not interrupted:
                raise stop.cause from None
        self._finish(interrupted)
        if self.step >= total_steps:
            return Ending.COMPLETE
        return Ending.INTERRUPTED if interrupted else Ending.PAUSED

    def _loop(self, last_step: int) -> bool:
        """Take steps until `last_step` or an interrupt. Return whether there was one."""
        with (
            StepRunner(self.train_step, self.dataset, self.corrupt_images) as runner,
            Progress(self.dist_ctx, self.config, self.step) as progress,
        ):
            baseline = self._evaluate_if_due() if self.step == 0 else {}  # These go on the first step's line.
            while True:
                result = runner.step(is_last=self.step + 1 == last_step)
                self.train_step.loss_scaler.raise_if_diverged(self.step, self.config.total_steps)
                stopping = result.stop_requested or self.step == last_step
                should_log = stopping or (self.step - 1) % self.config.train.log_every == 0
                progress.advance(result.times_by_rank, result.metrics["total_loss"], write_line=should_log)

                may_measure = not result.stop_requested or self.step == self.config.total_steps  # Ctrl+C is quick.
                scores = self._evaluate_if_due() if may_measure else {}
                times = progress.mean_times()._asdict()
                if should_log or scores:
                    self._log(result.metrics | times, baseline or scores)
                if baseline and scores:  # Those of step 1 then get a line of their own.
                    self._log(times, scores)

                self._keep_teacher_if_due()
                if stopping:
                    self.checkpointer.save(self.step, self.state_dict())
                    return result.stop_requested
                saved = self._save_if_due(result.elapsed_seconds)
                if saved or scores or baseline:
                    self._update_report()
                baseline = {}

    def state_dict(self) -> dict[str, Any]:
        """Return everything that a checkpoint holds, by its stored names."""
        return self.train_step.state_dict() | {
            "backbone": train_state.describe_backbone(self.config, {}, self.run_id).metadata(),
            "settings": self.settings_record,
            "histories": self.validator.state_dict(),
        }

    def export_teacher(self, path: Path) -> None:
        """Write the teacher in the original's format."""
        teacher = train_state.gather_teacher(self.train_step, self.run_id)
        if self.dist_ctx.is_main:
            write_teacher(files.writable_folder(path.parent) / path.name, teacher.tensors, teacher.backbone)

    def _try_to_export_teacher(self, path: Path) -> None:
        with files.best_effort("export the teacher"):
            self.export_teacher(path)

    def _save_if_due(self, elapsed_seconds: float) -> bool:
        """Write a checkpoint and the teacher if it is time, and return whether it was."""
        is_healthy = self.train_step.loss_scaler.failures == 0  # or good checkpoints would be rotated out
        if not (is_healthy and self.checkpointer.is_due(self.step, elapsed_seconds)):
            return False
        self.checkpointer.save(self.step, self.state_dict(), elapsed_seconds)
        self._try_to_export_teacher(self.folder / TEACHER_FILE)
        return True

    def _keep_teacher_if_due(self) -> None:
        period = self.config.evaluation.eval_period_iterations
        if period > 0 and self.step % period == 0:
            self._try_to_export_teacher(self.folder / "eval" / f"training_{self.step - 1}" / TEACHER_FILE)

    def _evaluate_if_due(self) -> dict[str, float]:
        if not self.validator.is_due(self.step):
            return {}
        workers = self.train_step.plan.workers
        self.validator.score_start(workers)
        self.validator.score_references(workers)
        return self.validator.run(train_state.gather_teacher(self.train_step, self.run_id), self.step, workers)

    def _log(self, metrics: dict[str, float], scores: dict[str, float]) -> None:
        batch_size = {"current_batch_size": self.config.train.batch_size_per_gpu}
        self.metrics.log(self.step - 1, metrics | batch_size | scores)

    def _update_report(self) -> None:
        would_lose_verdict = self._has_new_history and self.step == self._first_step
        if self.dist_ctx.is_main and not (would_lose_verdict and (self.folder / run_folder.REPORT).exists()):
            with files.best_effort("update the report"):
                metrics_file = self.folder / run_folder.METRICS
                rows = drives.patiently(metrics_file, lambda: read_rows(metrics_file))
                self.report.write(self.step, self.validator.verdict(), self.validator.class_tables(), rows)

    def _save_before_failing(self) -> None:
        if self.step > self.checkpointer.saved_step:
            self.checkpointer.save(self.step, self.state_dict())
            self._try_to_export_teacher(self.folder / TEACHER_FILE)

    def _finish(self, interrupted: bool) -> None:
        self.export_teacher(self.folder / TEACHER_FILE)
        self._update_report()
        total_steps = self.config.total_steps
        if self.step < total_steps:
            condition = "" if interrupted else ", without --stop-at"
            log.info("Paused at step %d of %d. The same command resumes%s.", self.step, total_steps, condition)
        else:
            log.info("The run is complete, after %d steps. %s", total_steps, "\n".join(self.validator.verdict()))
        peak_bytes = max(self.dist_ctx.all_gather_object(hardware.peak_memory(self.dist_ctx.device)))
        log.info("Peak memory: %.2f GiB.", peak_bytes / hardware.GIB)
        if self.dist_ctx.is_main:
            log.info("Weights: %s\nReport: %s", self.folder / TEACHER_FILE, self.folder / run_folder.REPORT)
