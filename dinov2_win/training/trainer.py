"""What each rank does for `train`: set up or resume, then step, measure and save until done."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

from dinov2_win.data.corrupt_images import CorruptImageReport
from dinov2_win.data.specs import open_dataset
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import PeerError, RunError
from dinov2_win.evaluation.features import FeatureExtractor, Resources
from dinov2_win.evaluation.setup import inference_dtype
from dinov2_win.system import files, hardware, logs, waiting
from dinov2_win.training import data_record, loss_scaler, run_folder, settings, train_state
from dinov2_win.training.best_teacher import Best, find_best, write_best
from dinov2_win.training.metrics import MetricsLogger, read_rows
from dinov2_win.training.online_eval import OnlineEvaluator
from dinov2_win.training.planner import Planner
from dinov2_win.training.progress import Progress
from dinov2_win.training.request import TrainRequest
from dinov2_win.training.step_runner import StepRunner, StoppedBetweenSteps
from dinov2_win.training.train_step import TrainStep
from dinov2_win.visualization.report import Report
from dinov2_win.weights import checkpoints
from dinov2_win.weights.backbone import BackboneWeights, Tensors
from dinov2_win.weights.locate import TEACHER_FILE
from dinov2_win.weights.writing import write_teacher

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 15 * 60


def train(dist_ctx: DistContext, request: TrainRequest) -> bool:
    """Returns False if the run was interrupted."""
    run = Trainer(dist_ctx, request)
    with contextlib.closing(run):
        if request.eval_only:
            run.export(run.folder / "eval" / f"manual_{run.trainer.steps_done}" / TEACHER_FILE)
            return True
        return run.train(min(request.stop_at or run.config.total_steps, run.config.total_steps))


class Trainer:
    """All ranks make the same calls. Only the first one touches the run's files."""

    def __init__(self, dist_ctx: DistContext, request: TrainRequest) -> None:
        asked = request.config
        self.dist_ctx, self.folder = dist_ctx, files.writable_folder(asked.train.output_dir)
        with files.best_effort("open the log file"):
            logs.log_to_folder(self.folder, dist_ctx.rank)
        self.data = open_dataset(asked.train.dataset_path)
        val = open_dataset(asked.evaluation.dataset_path) if asked.evaluation.dataset_path else None
        settings.check_machines_agree(dist_ctx, request, {"--data": self.data} | ({"--val-data": val} if val else {}))

        checkpoint = checkpoints.newest(self.folder / run_folder.CHECKPOINTS) if dist_ctx.is_main else None
        saved = dist_ctx.broadcast_object(checkpoint and checkpoint.state)
        names_file, data_changes = self.folder / run_folder.IMAGE_NAMES, []
        if saved:
            data_changes = dist_ctx.broadcast_object(
                dist_ctx.is_main and data_record.describe_changes(saved["settings"], names_file, self.data)
            )
            self.config = settings.for_resume(request, saved["settings"], data_changes)
        else:
            self.config, initial = settings.for_new_run(dist_ctx, request, self.data)
        self._settings = settings.record(request, self.config, saved and saved["settings"]) | data_record.record(
            self.data
        )
        self._introduce()
        self.monitor = OnlineEvaluator(self.config, self.data, val, saved["histories"] if saved else {})
        self.trainer = TrainStep(dist_ctx, self.config, Planner(dist_ctx, self.config).plan())
        if saved:
            train_state.restore(self.trainer, saved, checkpoint.tensors() if checkpoint else ())
            log.info("Resuming at step %d.", self.trainer.steps_done)
        else:
            train_state.initialize(self.trainer, initial)

        self._damage = {
            self.data.description: CorruptImageReport(len(self.data), self.config.data.max_damaged_fraction)
        }
        self._saved_at, self._saved_step = 0.0, self.trainer.steps_done
        if val is not None:
            self.monitor.history.best = dist_ctx.broadcast_object(dist_ctx.is_main and self._find_best())
        if dist_ctx.is_main:
            if not saved or data_changes or not names_file.exists():
                data_record.write_names(names_file, self.data)
            run_folder.write_config(self.folder, self.config)
            self._journal = MetricsLogger(self.folder, self.trainer.steps_done)
            self._report = Report(
                self.folder / run_folder.REPORT, self.folder / run_folder.PICTURES, self.config, self.data
            )

    def train(self, last_step: int) -> bool:
        try:
            interrupted = self.trainer.steps_done < last_step and self._loop(last_step)
        except StoppedBetweenSteps as stop:
            self._rescue()
            if not any(self.dist_ctx.all_gather_object(waiting.stop_requested.is_set())):
                raise stop.cause from None
            interrupted = True
        done, total = self.trainer.steps_done, self.config.total_steps
        self.export(self.folder / TEACHER_FILE)
        self._update_report()
        if done < total:
            log.info(
                "Paused at step %d of %d. The same command resumes%s.",
                done,
                total,
                "" if interrupted else ", without --stop-at",
            )
        else:
            log.info("The run is complete, after %d steps. %s", total, self.monitor.verdict())
        log.info(
            "Peak memory: %.2f GiB.",
            max(self.dist_ctx.all_gather_object(hardware.peak_memory(self.dist_ctx.device))) / hardware.GIB,
        )
        if self.dist_ctx.is_main:
            log.info("Weights: %s\nReport: %s", self.folder / TEACHER_FILE, self.folder / run_folder.REPORT)
        return done == total or not interrupted

    def export(self, path: Path) -> None:
        backbone, tensors = train_state.teacher(self.trainer)
        if self.dist_ctx.is_main:
            write_teacher(files.writable_folder(path.parent) / path.name, tensors, backbone)

    def close(self) -> None:
        if self.dist_ctx.is_main:
            self._journal.close()

    def _introduce(self) -> None:
        config = self.config
        log.info(
            "Training on %s: %d steps of %d images (%d x %d) make %.1f passes over its %d images.",
            self.data.description,
            config.total_steps,
            config.global_batch,
            config.micro_batches,
            config.train.batch_size_per_gpu,
            config.total_steps * config.global_batch / len(self.data),
            len(self.data),
        )

    def _loop(self, last_step: int) -> bool:
        """Returns whether it was interrupted."""
        trainer, config = self.trainer, self.config
        with (
            StepRunner(trainer, self.data, self._damage[self.data.description]) as stepper,
            Progress(self.dist_ctx, config, trainer.steps_done) as progress,
        ):
            measured = self._measure() if trainer.steps_done == 0 else {}
            while True:
                values, times, interrupted, now = stepper.step()
                step = trainer.steps_done
                leaving = interrupted or step == last_step
                trainer.guard.check(min(step, 3) if step == config.total_steps else loss_scaler.PATIENCE)
                worth_a_line = (step - 1) % config.train.log_every == 0 or leaving
                progress.advance(times, values["total_loss"], worth_a_line)
                if step == config.total_steps or not interrupted:
                    measured |= self._measure()
                if self.dist_ctx.is_main and (worth_a_line or measured):
                    values |= progress.mean_times()._asdict() | {"current_batch_size": config.train.batch_size_per_gpu}
                    self._journal.add(step - 1, values | measured)
                self._keep(step, now, leaving, report=bool(measured))
                if leaving:
                    return interrupted
                measured = {}

    def _keep(self, step: int, now: float, leaving: bool, report: bool) -> None:
        """Write whatever is due after `step`."""
        period, every = self.config.evaluation.eval_period_iterations, self.config.train.checkpoint_every
        overdue = now - self._saved_at > CHECKPOINT_SECONDS
        due = (overdue or (every and step % every == 0)) and not self.trainer.guard.failures
        if due or leaving:
            self._save()
            self._saved_at = now
        if period and step % period == 0:
            with files.best_effort("export the teacher"):
                self.export(self.folder / "eval" / f"training_{step - 1}" / TEACHER_FILE)
        if due and not leaving:
            with files.best_effort("export the teacher"):
                self.export(self.folder / TEACHER_FILE)
        if (due or report) and not leaving:
            self._update_report()

    def _rescue(self) -> None:
        """Save the steps since the last checkpoint, before the run ends on an error."""
        if self.trainer.steps_done > self._saved_step:
            self._save()
            with files.best_effort("export the teacher"):
                self.export(self.folder / TEACHER_FILE)

    def _measure(self) -> dict[str, float]:
        """Measure the teacher if that is due. A measurement that fails is no reason to stop."""
        step = self.trainer.steps_done
        if not self.monitor.due(step):
            return {}
        backbone, tensors = train_state.teacher(self.trainer)
        resources = Resources(
            inference_dtype(self.dist_ctx, self.config.train.precision), workers=self.trainer.plan.workers
        )
        try:
            with failing_together(self.dist_ctx):
                extractor = FeatureExtractor(self.dist_ctx, backbone, resources, self.config.data)
            extractor.damage, extractor.strict = dict(self._damage), False
            values, bank = self.monitor.measure(extractor, step)
            self._keep_if_best(step, values.get("knn_top1", -1), backbone, tensors)
        except PeerError:
            raise
        except RunError as error:
            log.warning("Could not measure the teacher at step %d, carrying on: %s", step, error)
            return {}
        self._damage = extractor.damage
        with files.best_effort("draw the report's pictures"), failing_together(self.dist_ctx):
            if self.dist_ctx.is_main:
                self._report.draw(extractor, self.monitor.bank_data, bank, at_start=step == 0)
        return values

    def _find_best(self) -> Best:
        history, others = self.monitor.history, self.monitor.histories.values()
        taken = {other.best_file for other in others if other is not history and other.best_step >= 0}
        return find_best(self.folder, self.monitor.basis, history.best if history.best_step >= 0 else None, taken)

    def _keep_if_best(self, step: int, top1: float, backbone: BackboneWeights, tensors: Tensors) -> None:
        history = self.monitor.history
        if top1 > history.best_top1:
            best = Best(history.best_file, top1, step)
            written = self.dist_ctx.is_main and write_best(self.folder, self.monitor.basis, best, backbone, tensors)
            if self.dist_ctx.broadcast_object(written):
                history.best = best

    def _save(self) -> None:
        trainer, tensors = self.trainer, train_state.tensors(self.trainer)
        if self.dist_ctx.is_main:
            content: dict[str, Any] = train_state.counters(trainer) | {
                "backbone": train_state.described(trainer.config, {}).metadata(),
                "settings": self._settings,
                "histories": {key: dataclasses.asdict(value) for key, value in self.monitor.histories.items()},
            }
            keep = self.config.train.keep_checkpoints
            path = checkpoints.write(self.folder / run_folder.CHECKPOINTS, trainer.steps_done, content, tensors, keep)
            log.info("Saved %s.", path)
        for _ in tensors:  # the other ranks only contribute their parts
            pass
        self._saved_step = trainer.steps_done

    def _update_report(self) -> None:
        if self.dist_ctx.is_main:
            with files.best_effort("update the report"):
                self._report.write(
                    self.trainer.steps_done, self.monitor.verdict(), read_rows(self.folder / run_folder.METRICS)
                )
