"""A task is images to learn from and images to be scored on. A probe fits a head to it, and the task scores that."""

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import numpy as np
from torch import Tensor

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.masked import MaskedDataset
from dinov2_win.data.images.label_masks import Legend
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.manifest import Manifest, Role
from dinov2_win.data.manifest.masked_images import MaskedImages
from dinov2_win.data.manifest.targets import CLASSIFY, SEGMENT
from dinov2_win.errors import UserError
from dinov2_win.evaluation.answers import Answers
from dinov2_win.evaluation.classification.predictors import Predictor, rank_in_turns
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.evaluation.labeled import LabeledDataset, LabeledFeatures, label_scored_data
from dinov2_win.evaluation.probes.base import Fitted, Probe
from dinov2_win.evaluation.scored_data import OWN_TEST_SPLIT, ScoredData, ScoredSets
from dinov2_win.evaluation.scores import Outcome
from dinov2_win.evaluation.segmentation import segmenters
from dinov2_win.evaluation.segmentation.segmenters import Segmenter

log = logging.getLogger(__name__)

PartT = TypeVar("PartT", LabeledDataset, MaskedDataset)

_IMAGES_FOR_NEIGHBORS = 1000  # in the report of a probe that has no class tokens of the training images at hand


@dataclass
class Scored:
    """How a head has done on some images, and what it has said of them."""

    outcome: Outcome
    answers: Answers | None = None  # of a head for whole images
    truth: Sequence[str] = ()  # the labels that it should have given
    patch_scores: Tensor | None = None  # an anomaly detector's
    masks: dict[int, bytes] = field(default_factory=dict)  # a segmenter's, as PNG files, by index; on the main rank


@dataclass
class Findings:
    """One probe's result for one backbone."""

    extractor: FeatureExtractor
    fitted: Fitted
    val: Scored
    tests: dict[str, Outcome]  # on further sets, by their names

    @property
    def outcome(self) -> Outcome:
        """The main result."""
        return self.val.outcome

    def as_results(self) -> dict[str, Any]:
        """Return the entries of results.json."""
        tests = {name: outcome.as_results() for name, outcome in self.tests.items()}
        size = self.extractor.preprocessing.image_size
        return self.outcome.as_results() | {"image_size": size, "tests": tests} | self.fitted.details


@dataclass
class Task(ABC, Generic[PartT]):
    """All ranks make the same calls."""

    train: PartT
    val: PartT
    tests: dict[str, PartT] = field(default_factory=dict, kw_only=True)

    def run(self, probe: Probe, extractor: FeatureExtractor, folder: Path, keeps_masks: bool = False) -> Findings:
        """Fit the probe's head on a backbone's features, and score it."""
        return self.assess(probe.fit(self, extractor, folder), extractor, keeps_masks)

    def assess(self, fitted: Fitted, extractor: FeatureExtractor, keeps_masks: bool = False) -> Findings:
        """Score a head on all images that are held out."""
        val = self.score(fitted.head, extractor, self.val, keeps_masks)
        tests = {name: self.score(fitted.head, extractor, part).outcome for name, part in self.tests.items()}
        return Findings(extractor, fitted, val, tests)

    def learning_curve(self, findings: Findings) -> list[tuple[int, Outcome]]:
        """Return the outcome for each number of training images that the probe has tried, the fewest first."""
        if not findings.outcome.has_score:
            return []
        curve: list[tuple[int, Outcome]] = [
            (count, self.score(head, findings.extractor, self.val).outcome) for count, head in findings.fitted.smaller
        ]
        return [*curve, (len(self.train.indices), findings.outcome)]

    def finished_head(self, head: Any, outcome: Outcome) -> Any:
        """Return the head to be stored, which may know how well it has done."""
        return head

    @abstractmethod
    def score(self, head: Any, extractor: FeatureExtractor, part: PartT, keeps_masks: bool = False) -> Scored:
        """Hold what `head` says of some images against the truth."""

    @abstractmethod
    def for_predicting(self) -> dict[str, Any]:
        """Return the fields of a `StoredModel` that say what the head's answers mean."""

    def neighbors(self, findings: Findings) -> tuple[LabeledFeatures, LabeledFeatures] | None:
        """Return class tokens of training and of validation images, by which a report can show similar ones."""
        return None


@dataclass
class ClassificationTask(Task[LabeledDataset]):
    """A class for each image."""

    selection: LabeledDataset | None = None  # on which a probe's settings are to be chosen

    @classmethod
    def open(cls, manifest: Manifest, sets: ScoredSets, settings: Data, channels: int) -> "ClassificationTask":
        """Return the task that a manifest holds."""
        images = functools.partial(_images_of, manifest, settings, channels)

        def labeled(data: ScoredData, which: np.ndarray, part: str) -> LabeledDataset:
            return label_scored_data(images(which, part), data, train.classes, sets.real_labels)

        train = LabeledDataset.of(images(manifest.is_learned, "training"))
        val = labeled(sets.val, manifest.is_scored, manifest.scored_part)
        tests = {data.spec: labeled(data, which, "test") for data, which in _test_sets(manifest, sets)}
        is_for_choosing = manifest.is_in(Split.TRAIN, Role.SELECTION)
        selection = labeled(ScoredData("", val.metric), is_for_choosing, "chosen") if is_for_choosing.any() else None
        return cls(train, val, selection, tests=tests)

    def score(
        self, head: Predictor, extractor: FeatureExtractor, part: LabeledDataset, keeps_masks: bool = False
    ) -> Scored:
        dist_ctx = extractor.dist_ctx
        own = part.features(extractor, head.kind)
        (ranking,) = rank_in_turns(
            dist_ctx, own.features, lambda features: [head.rank(features, dist_ctx.device, part.class_subset)]
        )
        return Scored(
            own.outcome(ranking.classes), ranking.as_answers(part.titles), part.label_texts(own.features.indices)
        )

    def for_predicting(self) -> dict[str, Any]:
        return {"classes": self.train.titles, "task": CLASSIFY}

    def neighbors(self, findings: Findings) -> tuple[LabeledFeatures, LabeledFeatures]:
        extractor = findings.extractor
        kind = cast(Predictor, findings.fitted.head).kind
        train = self.train
        if kind is not FeatureKind.CLASS_TOKEN:
            train = train.only(np.random.default_rng(0).permutation(train.indices)[:_IMAGES_FOR_NEIGHBORS])
        val = self.val.features(extractor, kind).class_tokens(extractor.backbone.arch.embed_dim)
        return train.features(extractor), val


@dataclass
class SegmentationTask(Task[MaskedDataset]):
    """A class for each pixel."""

    legend: Legend

    @classmethod
    def open(cls, manifest: Manifest, sets: ScoredSets, settings: Data, channels: int) -> "SegmentationTask":
        """Return the task that a manifest holds."""
        masked = MaskedImages(manifest, settings, channels)
        train = masked.part(manifest.is_learned, "training")
        val = masked.part(manifest.is_scored, manifest.scored_part)
        tests = {data.spec: masked.part(which, "test") for data, which in _test_sets(manifest, sets)}
        if (manifest.masks[manifest.is_learned] < 0).all():
            log.warning(
                "All training masks are empty, so no defect can be learned. To learn from some of the other images, "
                "pass --split-column none."
            )
        return cls(train, val, masked.legend([train, val, *tests.values()]), tests=tests)

    def score(
        self, head: Segmenter, extractor: FeatureExtractor, part: MaskedDataset, keeps_masks: bool = False
    ) -> Scored:
        outcome, masks = segmenters.score(extractor, head, part, self.legend, keeps_masks)
        return Scored(outcome, masks=masks)

    def for_predicting(self) -> dict[str, Any]:
        return {"classes": self.legend.names, "legend": self.legend, "task": SEGMENT}


def open_parts(
    manifest: Manifest, sets: ScoredSets, settings: Data, channels: int, label: Callable[[Dataset], LabeledDataset]
) -> tuple[LabeledDataset, LabeledDataset, dict[str, LabeledDataset]]:
    """Return the training images, the validation images and any test sets, each as `label` labels it."""
    images = functools.partial(_images_of, manifest, settings, channels)
    train = label(images(manifest.is_learned, "training"))
    val = label(images(manifest.is_scored, manifest.scored_part))
    return train, val, {data.spec: label(images(which, "test")) for data, which in _test_sets(manifest, sets)}


def _images_of(manifest: Manifest, settings: Data, channels: int, which: np.ndarray, part: str) -> Dataset:
    if not which.any():
        raise UserError(f"No {part} image of {manifest.files.description} is left. `describe` shows why.")
    dataset = manifest.images(np.flatnonzero(which), settings, channels, part, is_scored=True)
    if dataset.blank_tiles:
        log.warning(
            "Leaving out %d blank or no-data tiles of %s. data.min_tile_contrast=0 keeps the blank ones.",
            dataset.blank_tiles,
            dataset.description,
        )
    return dataset


def _test_sets(manifest: Manifest, sets: ScoredSets) -> list[tuple[ScoredData, np.ndarray]]:
    """Return each further set that is to be scored, with whether each file of the manifest is in it."""
    given = [(data, manifest.is_in(Split.TEST, role)) for role, data in enumerate(sets.tests, Role.TEST)]
    if not sets.with_test_split:
        return given
    is_test = manifest.is_in(Split.TEST, Role.DATA, Role.VAL)
    if not is_test.any():
        raise UserError(f"--test needs a test split, and {manifest.files.description} has none of its own.")
    return [(sets.val._replace(spec=OWN_TEST_SPLIT), is_test), *given]
