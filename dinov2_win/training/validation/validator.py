"""Measuring during a run whether the teacher is getting better: by its labels or its masks, or else by hints."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dinov2_win.data.datasets.fingerprint import digest
from dinov2_win.data.loading.corrupt_images import CorruptImageReport
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import PeerError, RunError
from dinov2_win.evaluation import health
from dinov2_win.evaluation.features import FeatureExtractor, Resources
from dinov2_win.evaluation.probes import KnnProbe, SegmentationProbe
from dinov2_win.evaluation.scores import Outcome, describe
from dinov2_win.methods.base import Method
from dinov2_win.reports.page import ClassTables
from dinov2_win.reports.report import Report
from dinov2_win.reports.samples import Shown
from dinov2_win.storage import migrations
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.system import files, hardware
from dinov2_win.training.start.setup import RunSetup
from dinov2_win.training.train_state import TeacherWeights, gather_reference
from dinov2_win.training.validation.history import KNN, VOTERS, WHOLE_KNN, BestTeacher, History, find_best, write_best
from dinov2_win.training.validation.images import choose_eval_images, choose_masked_images

log = logging.getLogger(__name__)

_KNN = KnnProbe(ks=())  # with no scores but the main one
_PATCH_KNN = SegmentationProbe(quick=True)


class _Measurement(NamedTuple):
    scores: dict[str, float]  # as they are logged
    outcomes: dict[str, Outcome]  # behind those that need labels
    bank: Shown
    queries: Shown


class Validator:
    """Scores the teacher now and then, keeps the best one, and draws the report's pictures. All ranks take part."""

    def __init__(
        self, dist_ctx: DistContext, setup: RunSetup, method: Method, report: Report, corrupt_images: CorruptImageReport
    ) -> None:
        config = setup.config
        settings = config.evaluation
        self._dist_ctx = dist_ctx
        self._dtype = hardware.DTYPES[dist_ctx.precision(setup.scoring_precision)]
        self._config = config
        self._folder = setup.folder
        self._report = report
        self._method = method
        self._corrupt_images = {setup.data.train.description: corrupt_images}  # by dataset, so each is reported once
        self._images = choose_eval_images(setup.data, settings.max_images)
        self._masked = choose_masked_images(setup.data, settings.max_images, config.data)
        prefers_miou = settings.best_by == "miou" or (settings.best_by == "auto" and self._images.knn is None)
        self._best_by = "miou" if self._masked and prefers_miou else "knn_top1"
        self._image_size = Preprocessing.from_config(config).image_size
        self._overlap = setup.data.manifest.overlap

        tenth_of_the_run = min(max(config.total_steps // 10, 100), 5000)
        self._period = tenth_of_the_run if settings.knn_every is None else settings.knn_every

        # Scores on other images or at another size do not compare, so each such choice has a history of its own.
        self._view = (settings.max_images, settings.image_size, settings.crop_fraction)
        self._val = setup.data.val
        self._history_key = repr((*self._images_behind_scores(), *self._view, *self._choices_behind_scores()))
        self._histories = {self._history_key: History()}
        self._start = self._start_at_own_size(setup)

    @property
    def _history(self) -> History:
        return self._histories[self._history_key]

    def is_due(self, step: int) -> bool:
        """Return whether the teacher is to be measured after `step` steps."""
        return self._period > 0 and (step % self._period == 0 or step == self._config.total_steps)

    def score_references(self, workers: int) -> None:
        """Measure the method's other models, unless that has been done on these images."""
        for reference in self._method.references() if self._images.knn else ():
            if reference.metric not in self._history.references:
                with _carrying_on(f"the {reference.title}"):
                    extractor = self._build_extractor(gather_reference(reference), workers)
                    outcome = self._measure(extractor, with_all=False, with_masks=False).outcomes[KNN]
                    description = describe(outcome, extractor.preprocessing.image_size)
                    self._history.references[reference.metric] = (reference.title, outcome.score, description)

    def score_start(self, workers: int) -> None:
        """Measure the weights of `--init` once at their own size, which is how anybody would have used them."""
        start, self._start = self._start, None
        if start is None:
            return
        size = start.preprocessing.image_size
        log.info("Scoring the start at its own %d pixels too. evaluation.image_size sets one size for all.", size)
        with _carrying_on("the start at its own size"):
            outcomes = self._measure(self._build_extractor(start, workers), with_all=True).outcomes
            self._history.own_size = size
            self._history.own_size_outcomes = {name: outcome.pack() for name, outcome in outcomes.items()}

    def run(self, teacher: TeacherWeights, step: int, workers: int) -> dict[str, float]:
        """Measure `teacher`, and return its scores. A measurement that fails returns none, and the run goes on."""
        measurement = None
        with _carrying_on(f"the teacher at step {step}"):
            extractor = self._build_extractor(teacher.backbone, workers)
            measured = self._measure(extractor, with_all=step in (0, self._config.total_steps))
            measured.scores.update(self._method.validate(extractor, self._val) if self._val else {})
            measurement = measured
        if measurement is None:
            return {}
        for dataset, report in extractor.corrupt_images.items():
            self._corrupt_images.setdefault(dataset, report).adopt(report)

        scores = measurement.scores | {"scored_step": step}
        scores |= {metric: score for metric, (_, score, _) in self._history.references.items()}
        self._history.add(step, scores, measurement.outcomes)
        self._announce(step, scores, measurement.outcomes)
        if scores.get(self._best_by, -1) > self._history.best_score:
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
                key: BestTeacher(history.best_file, history.best_score, history.best_step)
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
        task = self._images.knn
        is_alike = task is None or task.train.classes == task.val.images.classes
        state = migrations.rename_histories(dict(state), self._history_key, self._val, self._view, is_alike)
        self._histories |= {key: History(**fields) for key, fields in state.items()}

    def _images_behind_scores(self) -> list[str | None]:
        return [str(self._images.dataset.fingerprint), str(self._val.fingerprint)] if self._val else [None]

    def _choices_behind_scores(self) -> list[object]:
        choices: list[object] = [self._best_by, self._masked.legend] if self._masked else []
        task = self._images.knn
        if task and task.train.images is task.val.images and len(set(task.val.images.groups)) < len(task.val.images):
            choices.append(digest(task.val.indices.astype("<i8").tobytes()))  # Its halves depend on the groups.
        return choices

    def _start_at_own_size(self, setup: RunSetup) -> BackboneWeights | None:
        """Return those weights on every rank, if they are to be scored."""
        start = setup.start
        is_wanted = self._period and (self._images.knn or self._masked) and not self._config.evaluation.image_size
        if not (start and is_wanted and start.preprocessing.image_size != self._image_size):
            return self._dist_ctx.broadcast_object(None)
        size, fraction = start.preprocessing.image_size, start.preprocessing.crop_fraction
        view = dataclasses.replace(Preprocessing.from_config(self._config), squeezes=start.preprocessing.squeezes)
        start = dataclasses.replace(start.with_channels(self._config.student.in_chans), preprocessing=view, heads={})
        return self._dist_ctx.broadcast_object(start.with_eval_size(size, fraction))

    def _build_extractor(self, backbone: BackboneWeights, workers: int) -> FeatureExtractor:
        resources = Resources(self._dtype, workers=workers)
        with failing_together(self._dist_ctx):
            extractor = FeatureExtractor(self._dist_ctx, backbone, resources, self._config.data)
        # These are copies, since what a failed measurement could not read must not count against later ones.
        extractor.corrupt_images = copy.deepcopy(self._corrupt_images)
        extractor.strict = False  # features that are not finite make a bad score, which is worth logging
        return extractor

    def _measure(self, extractor: FeatureExtractor, with_all: bool, with_masks: bool = True) -> _Measurement:
        images = self._images
        tasks = {
            WHOLE_KNN: images.whole_knn if with_all else None,
            KNN: images.knn,
        }  # The first has the other's images.
        findings = {name: task.run(_KNN, extractor, self._folder) for name, task in tasks.items() if task}
        features = extractor.features(images.dataset, images.indices)
        with failing_together(self._dist_ctx):
            scores = {
                "effective_rank": health.effective_rank(features.values),
                "eval_spread": float(health.spread(features.values)),
            }
        scores |= {VOTERS[name]: own.fitted.details["voters"] for name, own in findings.items()}
        outcomes = {name: own.outcome for name, own in reversed(findings.items())}
        shown = [Shown(images.dataset, features)] * 2
        if images.knn:
            shown = [Shown.of(own) for own in images.knn.neighbors(findings[KNN])]
        if self._masked and with_masks:
            outcomes["miou"] = self._masked.run(_PATCH_KNN, extractor, self._folder).outcome
        for name, outcome in outcomes.items():
            low, high = outcome.interval()
            scores |= {name: outcome.score, f"{name}_low": low, f"{name}_high": high}
        return _Measurement(scores, outcomes, *shown)

    def _announce(self, step: int, scores: dict[str, float], outcomes: dict[str, Outcome]) -> None:
        words = {KNN: "k-NN", WHOLE_KNN: "with all images", "miou": "mIoU"}
        parts = [f"{words[name]} {describe(outcome, self._image_size)}" for name, outcome in outcomes.items()]
        parts[1:1] = [f"the {title}'s {description}" for title, _, description in self._history.references.values()]
        parts.append(f"effective rank {scores['effective_rank']:.1f}")
        log.info(
            "Step %d: %s.%s",
            step,
            ", ".join(parts),
            "" if outcomes else " Without --val-data this is a hint, not proof.",
        )
        for warning in self._history.warnings(progress=step / self._config.total_steps):
            log.warning("%s", warning)

    def _keep_as_best(self, teacher: TeacherWeights, step: int, score: float) -> None:
        """The history changes only if the file could be written, so that the verdict never names a lost teacher."""
        best = BestTeacher(self._history.best_file, score, step)
        written = False
        if self._dist_ctx.is_main:
            written = write_best(self._folder, self._history_key, best, teacher)
        if self._dist_ctx.broadcast_object(written):
            self._set_best(best)

    def _set_best(self, best: BestTeacher) -> None:
        self._history.best_file = best.file
        self._history.best_score = best.score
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
