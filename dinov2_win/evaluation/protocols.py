"""The protocols of `evaluate`: each opens its images once, and then scores any number of backbones on them."""

import dataclasses
import logging
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dinov2_win.config import flatten, with_values
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.legends import read_legend
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.manifest import Manifest, Role
from dinov2_win.data.manifest.masked_images import MaskedImages
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.errors import UserError
from dinov2_win.evaluation import knn, linear, logreg
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.findings import Findings
from dinov2_win.evaluation.labels import label_scored_data
from dinov2_win.evaluation.metrics import LabeledDataset, LabeledFeatures
from dinov2_win.evaluation.options import (
    EvaluateOptions,
    KnnOptions,
    LinearOptions,
    LogRegOptions,
    ScoredData,
    SegmentationOptions,
)
from dinov2_win.evaluation.predictors import Predictor
from dinov2_win.evaluation.segmentation import inference, patch_knn, probe
from dinov2_win.evaluation.segmentation.segmenters import Segmenter
from dinov2_win.evaluation.selection import chosen_on
from dinov2_win.evaluation.stored_model import SETTINGS_TO_REPEAT, StoredModel

log = logging.getLogger(__name__)

OWN_TEST_SPLIT = "test"  # its name among the results

_IMAGES_FOR_NEIGHBORS = 1000  # in the report of a linear probe, which has no features of the training images at hand


def read_data(options: EvaluateOptions, channels: int, seen: np.ndarray, folder: Path) -> Manifest:
    """Return the manifest of all that an evaluation reads. Its models have trained on the files that are `seen`."""
    request = DataRequest(
        options.train_data,
        options.config.data,
        Purpose.SCORE,
        channels,
        val_data="" if options.is_one_dataset else options.val_data.spec,
        test_data=[data.spec for data in options.test_sets],
        holds_out=options.is_one_dataset,
        seen=seen,
        given=options.given,
        output=folder,
    )
    protocol = options.protocol
    if isinstance(protocol, SegmentationOptions):
        masks, val_masks = protocol.train_masks or "", protocol.val_masks or ""
        request = dataclasses.replace(request, by_masks=True, masks=masks, val_masks=val_masks)
    if isinstance(protocol, LogRegOptions) and protocol.selection_data:
        request = dataclasses.replace(request, selection_data=protocol.selection_data.spec)
    return read_manifest(request)


class Task(ABC):
    """Images to learn from and images to be scored on. All ranks make the same calls."""

    train_images: Dataset
    val_images: Dataset

    def __init__(self, options: EvaluateOptions, manifest: Manifest) -> None:
        self.manifest = manifest
        self._options = options

    @abstractmethod
    def score(self, extractor: FeatureExtractor, folder: Path) -> Findings:
        """Fit the protocol's head on a backbone's features, and score it. Any progress is saved in `folder`."""

    def _test_sets(self) -> list[tuple[ScoredData, np.ndarray]]:
        """Return each further set that is to be scored, with whether each file of the manifest is in it."""
        options = self._options
        manifest = self.manifest
        sets = [(data, manifest.is_in(Split.TEST, role)) for role, data in enumerate(options.test_sets, Role.TEST)]
        if not options.scores_test_split:
            return sets
        is_test = manifest.is_in(Split.TEST, Role.DATA, Role.VAL)
        if not is_test.any():
            raise UserError(f"--test needs a test split, and {manifest.files.description} has none of its own.")
        return [(dataclasses.replace(options.val_data, spec=OWN_TEST_SPLIT), is_test), *sets]

    def _settings_to_repeat(self, **changes: Any) -> dict[str, Any]:
        values = flatten(with_values(self._options.config, changes))
        return {key: values[key] for key in SETTINGS_TO_REPEAT}


class ClassificationTask(Task):
    """k-NN, the linear probe or logistic regression."""

    def __init__(self, options: EvaluateOptions, manifest: Manifest, channels: int) -> None:
        super().__init__(options, manifest)
        self._channels = channels
        self.train = LabeledDataset.of(self._images(manifest.is_learned, "training"))
        self.val = self._labeled(options.val_data, manifest.is_scored, manifest.scored_part)
        self._tests = {data.spec: self._labeled(data, which, "test") for data, which in self._test_sets()}
        self.train_images = self.train.dataset
        self.val_images = self.val.dataset

    def score(self, extractor: FeatureExtractor, folder: Path) -> Findings:
        protocol = self._options.protocol
        predictor: Predictor
        if isinstance(protocol, LinearOptions):
            settings = linear.ProbeSettings.from_options(protocol, self._options.batch_size, len(self.train.indices))
            state = linear.Probe(extractor, self.train, settings, folder, protocol.select_on_val)
            predictor, val, details = linear.evaluate(state, self.val, protocol)
            train = self._some_training_features(extractor)
        else:
            val = LabeledFeatures.extract(extractor, self.val)
            train = LabeledFeatures.extract(extractor, self.train)
            if isinstance(protocol, KnnOptions):
                predictor, details = knn.evaluate(extractor.dist_ctx, train, val, protocol)
            else:
                assert isinstance(protocol, LogRegOptions), "It is the only one left."
                predictor, details = self._logreg(protocol, extractor, train, val)

        device = extractor.dist_ctx.device
        tests = {}
        for name, labeled in self._tests.items():
            own = LabeledFeatures.extract(extractor, labeled, predictor.kind)
            tests[name] = own.outcome(predictor.rank(own.features, device, labeled.class_subset).classes)
        ranking = predictor.rank(val.features, device, self.val.class_subset)
        model = StoredModel(extractor.backbone, predictor, self.train.titles, self._settings_to_repeat())
        pictured = (train, val.class_tokens(extractor.model.arch.embed_dim))
        return Findings(extractor, model, val.outcome(ranking.classes), details, tests, ranking, pictured)

    def _logreg(
        self, protocol: LogRegOptions, extractor: FeatureExtractor, train: LabeledFeatures, val: LabeledFeatures
    ) -> tuple[Predictor, dict[str, Any]]:
        selection = val if protocol.select_on_val else None
        if protocol.selection_data:
            which = self.manifest.is_in(Split.TRAIN, Role.SELECTION)
            selection = LabeledFeatures.extract(extractor, self._labeled(protocol.selection_data, which, "chosen"))
        # If C is chosen on a part of the training set, that part is scored by the validation set's metric.
        train = LabeledFeatures(train.features, dataclasses.replace(self.train, metric=self.val.metric))
        device = extractor.dist_ctx.device if protocol.device == "cuda" else torch.device("cpu")
        predictor, C = logreg.fit(train, selection, selection is not val, protocol, device)
        return predictor, {"C": C} | chosen_on(is_val=selection is val)

    def _some_training_features(self, extractor: FeatureExtractor) -> LabeledFeatures:
        indices = np.sort(np.random.default_rng(0).permutation(self.train.indices)[:_IMAGES_FOR_NEIGHBORS])
        return LabeledFeatures(extractor.features(self.train.dataset, indices), self.train)

    def _images(self, which: np.ndarray, part: str) -> Dataset:
        if not which.any():
            raise UserError(f"No {part} image of {self.manifest.files.description} is left. `describe` shows why.")
        images = self.manifest.images(np.flatnonzero(which), self._options.config.data, self._channels, part, True)
        if images.blank_tiles:
            log.warning(
                "Leaving out %d blank or no-data tiles of %s. data.min_tile_contrast=0 keeps the blank ones.",
                images.blank_tiles,
                images.description,
            )
        return images

    def _labeled(self, data: ScoredData, which: np.ndarray, part: str) -> LabeledDataset:
        return label_scored_data(self._images(which, part), data, self.train.classes, self._options.real_labels)


class SegmentationTask(Task):
    """The linear probe on patches, or patch k-NN."""

    def __init__(
        self, options: EvaluateOptions, protocol: SegmentationOptions, manifest: Manifest, channels: int
    ) -> None:
        super().__init__(options, manifest)
        self._protocol = protocol
        masked = MaskedImages(manifest, options.config.data, channels)
        self.train = masked.part(manifest.is_learned, "training")
        self.val = masked.part(manifest.is_scored, manifest.scored_part)
        self._tests = {data.spec: masked.part(which, "test") for data, which in self._test_sets()}
        parts = [self.train, self.val, *self._tests.values()]
        self.legend = read_legend((mask for part in parts for mask in part.whole_masks()), options.config.data)
        self.train_images = self.train.images
        self.val_images = self.val.images
        if (manifest.masks[manifest.is_learned] < 0).all():
            log.warning(
                "All training masks are empty, so no defect can be learned. To learn from some of the other images, "
                "pass --split-column none."
            )

    def score(self, extractor: FeatureExtractor, folder: Path) -> Findings:
        segmenter: Segmenter
        details: dict[str, Any]
        if self._protocol.quick:
            segmenter = patch_knn.fit(extractor, self.train, self.legend)
            details = {"method": "patch k-NN"}
        else:
            batch_size = self._options.batch_size
            settings = probe.ProbeSettings.of(self._protocol, batch_size, len(self.train.images), extractor)
            segmenter = probe.fit(extractor, self.train, self.legend, settings)
            details = {"method": "linear probe", **dataclasses.asdict(settings)}
        outcome, masks = inference.score(extractor, segmenter, self.val, self.legend, keeps_masks=True)
        tests = {name: inference.score(extractor, segmenter, own, self.legend)[0] for name, own in self._tests.items()}
        repeated = self._settings_to_repeat(**{"data.min_tile_contrast": 0})
        model = StoredModel(extractor.backbone, segmenter, self.legend.names, repeated, self.legend)
        return Findings(extractor, model, outcome, details, tests, masks=masks)
