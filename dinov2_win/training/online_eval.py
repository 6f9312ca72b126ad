"""Measuring during a run whether the teacher is getting better: k-NN where there are labels, and hints elsewhere."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from dinov2_win.data.corrupt_images import CorruptImageReport
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import PeerError, RunError
from dinov2_win.evaluation import health, knn
from dinov2_win.evaluation.features import FeatureExtractor, Features, Resources
from dinov2_win.evaluation.setup import inference_dtype
from dinov2_win.system import files
from dinov2_win.training.best_teacher import BestTeacher, find_best, write_best
from dinov2_win.training.eval_history import History
from dinov2_win.training.eval_images import choose_eval_images
from dinov2_win.training.run_setup import RunSetup
from dinov2_win.training.train_state import TeacherWeights
from dinov2_win.visualization.report import Report
from dinov2_win.weights.backbone import BackboneWeights

log = logging.getLogger(__name__)


class OnlineEvaluator:
    """Scores the teacher now and then, keeps the best one, and draws the report's pictures. All ranks take part."""

    def __init__(
        self, dist_ctx: DistContext, setup: RunSetup, report: Report, corrupt_images: CorruptImageReport
    ) -> None:
        config = setup.config
        settings = config.evaluation
        self._dist_ctx = dist_ctx
        self._config = config
        self._folder = setup.folder
        self._report = report
        self._distills = setup.frozen_teacher is not None
        self._corrupt_images = {setup.data.train.description: corrupt_images}  # by dataset, so each is reported once
        self._images = choose_eval_images(setup.data, settings.max_images)

        tenth_of_the_run = min(max(config.total_steps // 10, 100), 5000)
        self._period = tenth_of_the_run if settings.knn_every is None else settings.knn_every

        # Scores on other images or at another size do not compare, so each such choice has a history of its own.
        view = (settings.max_images, settings.image_size, settings.crop_fraction)
        if setup.data.val is None:
            self._history_key = self._first_release_key = repr((None, *view))
        else:
            bank_and_queries = (str(self._images.dataset.fingerprint), str(setup.data.val.fingerprint))
            self._history_key = repr((*bank_and_queries, *view))
            self._first_release_key = repr((setup.data.val.fingerprint.listing, *view))
        self._histories = {self._history_key: History()}

    @property
    def _history(self) -> History:
        return self._histories[self._history_key]

    def is_due(self, step: int) -> bool:
        """Return whether the teacher is to be measured after `step` steps."""
        return self._period > 0 and (step % self._period == 0 or step == self._config.total_steps)

    @property
    def lacks_frozen_teachers_score(self) -> bool:
        """Whether the run distills a model that has yet to be scored on these images. Once is enough."""
        return self._distills and self._images.knn is not None and self._history.frozen_teacher_top1 is None

    def score_frozen_teacher(self, backbone: BackboneWeights, workers: int) -> None:
        """Measure the model that is being distilled, so that its score can stand beside the student's."""
        with _carrying_on("the frozen teacher"):
            extractor = self._build_extractor(backbone, workers)
            bank = extractor.features(self._images.dataset, self._images.indices)
            self._history.frozen_teacher_top1 = self._score(extractor, bank)["knn_top1"]

    def run(self, teacher: TeacherWeights, step: int, workers: int) -> dict[str, float]:
        """Measure `teacher`, and return its scores. A measurement that fails returns none, and the run goes on."""
        scores = {}
        with _carrying_on(f"the teacher at step {step}"):
            extractor = self._build_extractor(teacher.backbone, workers)
            bank = extractor.features(self._images.dataset, self._images.indices)
            scores = self._score(extractor, bank)
        if not scores:
            return {}
        if self._history.frozen_teacher_top1 is not None:
            scores["teacher_knn_top1"] = self._history.frozen_teacher_top1
        for dataset, report in extractor.corrupt_images.items():
            self._corrupt_images.setdefault(dataset, report).adopt(report)

        self._history.add(step, scores)
        self._announce(step, scores)
        if scores.get("knn_top1", -1) > self._history.best_top1:
            self._keep_as_best(teacher, step, scores["knn_top1"])
        with files.best_effort("draw the report's pictures"), failing_together(self._dist_ctx):
            if self._dist_ctx.is_main:
                self._report.draw(extractor, self._images.dataset, bank, at_start=step == 0)
        return scores

    def verdict(self) -> str:
        """Say whether training has helped."""
        return self._history.verdict(self._config.total_steps)

    def find_best_teacher(self) -> None:
        """Learn from the run's folder which teacher is the best so far. It may be newer than the checkpoint."""
        if self._images.knn is None:
            return
        best = None
        if self._dist_ctx.is_main:
            remembered = {
                key: BestTeacher(history.best_file, history.best_top1, history.best_step)
                for key, history in self._histories.items()
                if history.best_step >= 0
            }
            best = find_best(self._folder, self._history_key, remembered)
        self._set_best(self._dist_ctx.broadcast_object(best))

    def state_dict(self) -> dict[str, Any]:
        """Return the histories, by their keys."""
        return {key: dataclasses.asdict(history) for key, history in self._histories.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on the values of a `state_dict`."""
        for stored_key, fields in state.items():
            key = self._history_key if stored_key == self._first_release_key else stored_key
            self._histories[key] = History(**fields)

    def _build_extractor(self, backbone: BackboneWeights, workers: int) -> FeatureExtractor:
        resources = Resources(inference_dtype(self._dist_ctx, self._config.train.precision), workers=workers)
        with failing_together(self._dist_ctx):
            extractor = FeatureExtractor(self._dist_ctx, backbone, resources, self._config.data)
        # These are copies, since what a failed measurement could not read must not count against later ones.
        extractor.corrupt_images = copy.deepcopy(self._corrupt_images)
        extractor.strict = False  # features that are not finite make a bad score, which is worth logging
        return extractor

    def _score(self, extractor: FeatureExtractor, bank: Features) -> dict[str, float]:
        with failing_together(self._dist_ctx):
            scores = {
                "effective_rank": health.effective_rank(bank.values),
                "eval_spread": float(health.spread(bank.values)),
            }
        task = self._images.knn
        if task is not None:
            queries = extractor.features(task.queries.dataset, task.query_indices)
            bank_labels = task.bank.targets(bank.indices)
            scores_by_k = knn.classify(
                self._dist_ctx, bank.values, bank_labels, queries, task.queries, [knn.DEFAULT_K], knn.TEMPERATURE
            )
            scores["knn_top1"] = scores_by_k[knn.DEFAULT_K]["top1"]
        return scores

    def _announce(self, step: int, scores: dict[str, float]) -> None:
        rank = f"effective rank {scores['effective_rank']:.1f}"
        if "knn_top1" in scores:
            beside = (
                f" (the frozen teacher's: {scores['teacher_knn_top1']:.2f}%)" if "teacher_knn_top1" in scores else ""
            )
            log.info("Step %d: k-NN %.2f%%%s, %s.", step, scores["knn_top1"], beside, rank)
        else:
            log.info("Step %d: %s. Without --val-data this is a hint, not proof.", step, rank)
        for warning in self._history.warnings(progress=step / self._config.total_steps):
            log.warning("%s", warning)

    def _keep_as_best(self, teacher: TeacherWeights, step: int, top1: float) -> None:
        """The history changes only if the file could be written, so that the verdict never names a lost teacher."""
        best = BestTeacher(self._history.best_file, top1, step)
        written = False
        if self._dist_ctx.is_main:
            written = write_best(self._folder, self._history_key, best, teacher)
        if self._dist_ctx.broadcast_object(written):
            self._set_best(best)

    def _set_best(self, best: BestTeacher) -> None:
        self._history.best_file = best.file
        self._history.best_top1 = best.top1
        self._history.best_step = best.step


@contextlib.contextmanager
def _carrying_on(subject: str) -> Iterator[None]:
    """A measurement that fails does not end the run, unless a rank is lost."""
    try:
        yield
    except PeerError:
        raise
    except RunError as error:
        log.warning("Could not measure %s, carrying on: %s", subject, error)
