"""Measuring during a run whether the teacher is getting better: by its labels or its masks, or else by hints."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dinov2_win.data.corrupt_images import CorruptImageReport
from dinov2_win.data.label_masks import read_legend
from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import PeerError, RunError
from dinov2_win.evaluation import health, knn
from dinov2_win.evaluation.features import FeatureExtractor, Features, Resources
from dinov2_win.evaluation.metrics import LabeledFeatures
from dinov2_win.evaluation.outcomes import Outcome, describe
from dinov2_win.evaluation.segmentation import inference, patch_knn
from dinov2_win.system import files, hardware
from dinov2_win.training.best_teacher import BestTeacher, find_best, write_best
from dinov2_win.training.eval_history import History
from dinov2_win.training.eval_images import choose_eval_images, choose_masked_images
from dinov2_win.training.resume import UNDERSTANDS_LAYOUTS
from dinov2_win.training.run_setup import RunSetup
from dinov2_win.training.train_state import TeacherWeights
from dinov2_win.visualization.report import Report
from dinov2_win.visualization.samples import Shown
from dinov2_win.visualization.tables import ClassTables
from dinov2_win.weights.backbone import BackboneWeights

log = logging.getLogger(__name__)


class _Measurement(NamedTuple):
    scores: dict[str, float]  # as they are logged
    outcomes: dict[str, Outcome]  # behind those that need labels
    bank: Shown
    queries: Shown


class OnlineEvaluator:
    """Scores the teacher now and then, keeps the best one, and draws the report's pictures. All ranks take part."""

    def __init__(
        self, dist_ctx: DistContext, setup: RunSetup, report: Report, corrupt_images: CorruptImageReport
    ) -> None:
        config = setup.config
        settings = config.evaluation
        self._dist_ctx = dist_ctx
        self._dtype = hardware.DTYPES[dist_ctx.precision(setup.scoring_precision)]
        self._config = config
        self._folder = setup.folder
        self._report = report
        self._distills = setup.frozen_teacher is not None
        self._corrupt_images = {setup.data.train.description: corrupt_images}  # by dataset, so each is reported once
        as_first_release = UNDERSTANDS_LAYOUTS not in setup.settings_record
        self._images = choose_eval_images(setup.data, settings.max_images, as_first_release)
        self._masked = choose_masked_images(setup.data, settings.max_images)
        masks = [mask for part in self._masked for mask in part.all_masks()]
        self._legend = read_legend(masks, config.data) if masks else None
        prefers_miou = settings.best_by == "miou" or (settings.best_by == "auto" and self._images.knn is None)
        self._best_by = "miou" if self._masked and prefers_miou else "knn_top1"
        self._image_size = Preprocessing.from_config(config).image_size
        self._overlap = setup.settings_record.get("overlap", "")

        tenth_of_the_run = min(max(config.total_steps // 10, 100), 5000)
        self._period = tenth_of_the_run if settings.knn_every is None else settings.knn_every

        # Scores on other images or at another size do not compare, so each such choice has a history of its own.
        view = (settings.max_images, settings.image_size, settings.crop_fraction)
        if setup.data.val is None:
            self._history_key = self._first_release_key = repr((None, *view))
        else:
            bank_and_queries = (str(self._images.dataset.fingerprint), str(setup.data.val.fingerprint))
            of_masks = [self._best_by, self._legend] if self._masked else []
            self._history_key = repr((*bank_and_queries, *view, *of_masks))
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
            outcome, _, _ = self._classify(extractor, self._bank_features(extractor))
            self._history.frozen_teacher_top1 = outcome.score
            self._history.frozen_teacher_description = describe(outcome, extractor.preprocessing.image_size)

    def run(self, teacher: TeacherWeights, step: int, workers: int) -> dict[str, float]:
        """Measure `teacher`, and return its scores. A measurement that fails returns none, and the run goes on."""
        measurement = None
        with _carrying_on(f"the teacher at step {step}"):
            extractor = self._build_extractor(teacher.backbone, workers)
            measurement = self._measure(extractor)
        if measurement is None:
            return {}
        for dataset, report in extractor.corrupt_images.items():
            self._corrupt_images.setdefault(dataset, report).adopt(report)

        scores = measurement.scores | {"scored_step": step}
        if self._history.frozen_teacher_top1 is not None:
            scores["teacher_knn_top1"] = self._history.frozen_teacher_top1
        self._history.add(step, scores, measurement.outcomes)
        self._announce(step, scores, measurement.outcomes)
        if scores.get(self._best_by, -1) > self._history.best_top1:
            self._keep_as_best(teacher, step, scores[self._best_by])
        with files.best_effort("draw the report's pictures"), failing_together(self._dist_ctx):
            if self._dist_ctx.is_main:
                self._report.draw(extractor, measurement.bank, measurement.queries, at_start=step == 0)
        return scores

    def verdict(self) -> list[str]:
        """Say whether training has helped."""
        sentences = self._history.verdict(self._config.total_steps, self._image_size, self._best_by)
        return [*sentences, self._overlap] if self._overlap else sentences

    def class_tables(self) -> list[ClassTables]:
        """Return, for each score, how each class has fared."""
        return [ClassTables.of(latest, first) for latest, first in self._history.outcomes().values()]

    def find_best_teacher(self) -> None:
        """Learn from the run's folder which teacher is the best so far. It may be newer than the checkpoint."""
        if self._images.knn is None and not self._masked:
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
        resources = Resources(self._dtype, workers=workers)
        with failing_together(self._dist_ctx):
            extractor = FeatureExtractor(self._dist_ctx, backbone, resources, self._config.data)
        # These are copies, since what a failed measurement could not read must not count against later ones.
        extractor.corrupt_images = copy.deepcopy(self._corrupt_images)
        extractor.strict = False  # features that are not finite make a bad score, which is worth logging
        return extractor

    def _measure(self, extractor: FeatureExtractor) -> _Measurement:
        features = self._bank_features(extractor)
        with failing_together(self._dist_ctx):
            scores = {
                "effective_rank": health.effective_rank(features.values),
                "eval_spread": float(health.spread(features.values)),
            }
        outcomes: dict[str, Outcome] = {}
        bank = queries = Shown(self._images.dataset, features)
        if self._images.knn:
            outcomes["knn_top1"], bank, queries = self._classify(extractor, features)
        if self._legend:
            masked_bank, masked_queries = self._masked
            segmenter = patch_knn.fit(extractor, masked_bank, self._legend)
            outcomes["miou"], _ = inference.score(extractor, segmenter, masked_queries, self._legend)
        for name, outcome in outcomes.items():
            low, high = outcome.interval()
            scores |= {name: outcome.score, f"{name}_low": low, f"{name}_high": high}
        return _Measurement(scores, outcomes, bank, queries)

    def _bank_features(self, extractor: FeatureExtractor) -> Features:
        return extractor.features(self._images.dataset, self._images.indices)

    def _classify(self, extractor: FeatureExtractor, bank_features: Features) -> tuple[Outcome, Shown, Shown]:
        task = self._images.knn
        assert task is not None, "There are labels."
        bank = LabeledFeatures(bank_features, task.bank)
        queries = LabeledFeatures(extractor.features(task.queries.dataset, task.query_indices), task.queries)
        outcome = knn.classify(self._dist_ctx, knn.fit(bank, queries), queries, [knn.DEFAULT_K])[knn.DEFAULT_K]
        return outcome, Shown.of(bank), Shown.of(queries)

    def _announce(self, step: int, scores: dict[str, float], outcomes: dict[str, Outcome]) -> None:
        words = {"knn_top1": "k-NN", "miou": "mIoU"}
        parts = [f"{words[name]} {describe(outcome, self._image_size)}" for name, outcome in outcomes.items()]
        if "teacher_knn_top1" in scores:
            parts.insert(1, f"the frozen teacher's {self._history.frozen_teacher_description}")
        parts.append(f"effective rank {scores['effective_rank']:.1f}")
        log.info(
            "Step %d: %s.%s",
            step,
            ", ".join(parts),
            "" if outcomes else " Without --val-data this is a hint, not proof.",
        )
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
