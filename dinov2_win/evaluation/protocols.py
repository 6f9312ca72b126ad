"""The protocols of `evaluate`: each opens its images once, and then scores any number of backbones on them."""

import dataclasses
import logging
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dinov2_win.config import flatten
from dinov2_win.data.datasets import splits
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.masked import open_masked_splits
from dinov2_win.data.datasets.opening import open_files
from dinov2_win.data.datasets.pieces import cut_into_pieces
from dinov2_win.data.label_masks import read_legend
from dinov2_win.evaluation import knn, linear, logreg
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.findings import Findings
from dinov2_win.evaluation.labels import label_scored_data, open_files_to_score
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
from dinov2_win.evaluation.stored_model import SETTINGS_TO_REPEAT, StoredModel

log = logging.getLogger(__name__)

_IMAGES_FOR_NEIGHBORS = 1000  # in the report of a linear probe, which has no features of the training images at hand


class Task(ABC):
    """Images to learn from and images to be scored on. All ranks make the same calls."""

    files: splits.Splits  # whole
    images: splits.Splits  # cut into any frames and tiles

    def __init__(self, options: EvaluateOptions) -> None:
        values = flatten(options.config)
        self._settings_to_repeat = {key: values[key] for key in SETTINGS_TO_REPEAT}

    @abstractmethod
    def score(self, extractor: FeatureExtractor, folder: Path) -> Findings:
        """Fit the protocol's head on a backbone's features, and score it. Any progress is saved in `folder`."""


class ClassificationTask(Task):
    """k-NN, the linear probe or logistic regression."""

    def __init__(self, options: EvaluateOptions, channels: int) -> None:
        super().__init__(options)
        self._options = options
        self._channels = channels
        settings = options.config.data
        files = open_files(options.train_data, settings)
        if options.is_one_dataset:
            self.files = splits.split_in_two(files, settings.val_fraction)
        else:
            val_files = open_files_to_score(options.val_data.spec, settings)
            self.files = splits.Splits(splits.training_part(files), val_files)
        self.train = LabeledDataset.of(cut_into_pieces(self.files.train, settings, channels))
        self.val = self._labeled(options.val_data, self.files.val)
        self.images = splits.Splits(self.train.dataset, self.val.dataset)
        log.info("Evaluating on %d training and %d validation images.", len(self.train.indices), len(self.val.indices))

    def score(self, extractor: FeatureExtractor, folder: Path) -> Findings:
        protocol = self._options.protocol
        predictor: Predictor
        if isinstance(protocol, LinearOptions):
            test_sets = {data.spec: self._labeled(data) for data in protocol.test_sets}
            settings = linear.ProbeSettings.from_options(protocol, self._options.batch_size, len(self.train.indices))
            state = linear.Probe(extractor, self.train, settings, folder)
            predictor, val, details = linear.evaluate(state, self.val, test_sets, protocol)
            train = self._some_training_features(extractor)
        else:
            val = LabeledFeatures.extract(extractor, self.val)
            train = LabeledFeatures.extract(extractor, self.train)
            if isinstance(protocol, KnnOptions):
                predictor, details = knn.evaluate(extractor.dist_ctx, train, val, protocol)
            else:
                assert isinstance(protocol, LogRegOptions), "It is the only one left."
                predictor, details = self._logreg(protocol, extractor, train, val)

        ranking = predictor.rank(val.features, extractor.dist_ctx.device, self.val.class_subset)
        model = StoredModel(extractor.backbone, predictor, self.train.classes, self._settings_to_repeat)
        pictured = (train, val.class_tokens(extractor.model.arch.embed_dim))
        return Findings(extractor, model, val.outcome(ranking.classes), details, ranking, pictured)

    def _logreg(
        self, protocol: LogRegOptions, extractor: FeatureExtractor, train: LabeledFeatures, val: LabeledFeatures
    ) -> tuple[Predictor, dict[str, float]]:
        selection = val if protocol.select_on_val else None
        if protocol.selection_data:
            selection = LabeledFeatures.extract(extractor, self._labeled(protocol.selection_data))
        # If C is chosen on a part of the training set, that part is scored by the validation set's metric.
        train = LabeledFeatures(train.features, dataclasses.replace(self.train, metric=self.val.metric))
        device = extractor.dist_ctx.device if protocol.device == "cuda" else torch.device("cpu")
        predictor, C = logreg.fit(train, selection, selection is not val, protocol, device)
        return predictor, {"C": C}

    def _some_training_features(self, extractor: FeatureExtractor) -> LabeledFeatures:
        indices = np.sort(np.random.default_rng(0).permutation(self.train.indices)[:_IMAGES_FOR_NEIGHBORS])
        return LabeledFeatures(extractor.features(self.train.dataset, indices), self.train)

    def _labeled(self, data: ScoredData, files: Dataset | None = None) -> LabeledDataset:
        settings = self._options.config.data
        images = cut_into_pieces(files or open_files_to_score(data.spec, settings), settings, self._channels)
        return label_scored_data(images, data, self.train.classes, self._options.real_labels)


class SegmentationTask(Task):
    """The linear probe on patches, or patch k-NN."""

    def __init__(self, options: EvaluateOptions, protocol: SegmentationOptions, channels: int) -> None:
        super().__init__(options)
        self._protocol = protocol
        self._batch_size = options.batch_size
        config = options.config
        val = None if options.is_one_dataset else (options.val_data.spec, protocol.val_masks)
        train_files, val_files = open_masked_splits((options.train_data, protocol.train_masks), val, config.data)
        self.files = splits.Splits(train_files.images, val_files.images)
        self.legend = read_legend([*train_files.all_masks(), *val_files.all_masks()], config.data)
        self.train = train_files.cut(config.data, channels)
        self.val = val_files.cut(config.data, channels)
        self.images = splits.Splits(self.train.images, self.val.images)
        log.info("Evaluating on %d training and %d validation images.", len(self.train.images), len(self.val.images))

    def score(self, extractor: FeatureExtractor, folder: Path) -> Findings:
        segmenter: Segmenter
        details: dict[str, Any]
        if self._protocol.quick:
            segmenter = patch_knn.fit(extractor, self.train, self.legend)
            details = {"method": "patch k-NN"}
        else:
            settings = probe.ProbeSettings.of(self._protocol, self._batch_size, len(self.train.images), extractor)
            segmenter = probe.fit(extractor, self.train, self.legend, settings)
            details = {"method": "linear probe", **dataclasses.asdict(settings)}
        outcome, masks = inference.score(extractor, segmenter, self.val, self.legend, keeps_masks=True)
        model = StoredModel(extractor.backbone, segmenter, self.legend.names, self._settings_to_repeat, self.legend)
        return Findings(extractor, model, outcome, details, masks=masks)
