"""What each rank does for `evaluate`: open the inputs, run one protocol, and write its results."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch

from dinov2_win.data.datasets import splits, summary
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.opening import open_files
from dinov2_win.data.datasets.pieces import cut_into_pieces
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation import knn, linear, logreg, results
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.labels import label_scored_data, open_files_to_score
from dinov2_win.evaluation.metrics import LabeledDataset, LabeledFeatures
from dinov2_win.evaluation.options import EvaluateOptions, KnnOptions, LinearOptions, LogRegOptions, ScoredData
from dinov2_win.evaluation.setup import load_for_eval, resources_for
from dinov2_win.system import logs
from dinov2_win.weights.backbone import BackboneWeights

log = logging.getLogger(__name__)

_WORST_CLASSES_SHOWN = 20


class Evaluation:
    """The model and the images that every protocol needs, with one method for each protocol."""

    def __init__(self, dist_ctx: DistContext, options: EvaluateOptions, folder: Path) -> None:
        logs.log_to_folder(folder, dist_ctx.rank)
        self.dist_ctx = dist_ctx
        self.options = options
        self.folder = folder
        train_files, val_files = _open_splits(options)
        backbone = _load_backbone(options)
        self._channels = backbone.arch.in_chans
        self.train = LabeledDataset.of(self._images_in(train_files))
        self.val = self._label(val_files, options.val_data)
        if dist_ctx.is_main:
            summary.report_duplicates(train_files, val_files)

        self.weights_digest = backbone.digest()
        self._check_ranks_have_same_inputs()
        resources = resources_for(dist_ctx, options.config, options.batch_size)
        self.extractor = FeatureExtractor(dist_ctx, backbone, resources, options.config.data)

    def run(self) -> None:
        """Run the protocol that the options name, and write and log its results."""
        log.info("Evaluating on %d training and %d validation images.", len(self.train.indices), len(self.val.indices))
        protocol = self.options.protocol
        match protocol:
            case KnnOptions():
                result = self._knn(protocol)
            case LinearOptions():
                result = self._linear(protocol)
            case LogRegOptions():
                result = self._logreg(protocol)

        if self.dist_ctx.is_main:
            self._write(result)
        self._log(result)

    def _knn(self, protocol: KnnOptions) -> dict[str, Any]:
        train = LabeledFeatures.extract(self.extractor, self.train)
        val = LabeledFeatures.extract(self.extractor, self.val)
        return knn.evaluate(self.dist_ctx, train, val, protocol)

    def _linear(self, protocol: LinearOptions) -> dict[str, Any]:
        test_sets = {data.spec: self._open(data) for data in protocol.test_sets}
        settings = linear.ProbeSettings.from_options(protocol, self.options.batch_size, len(self.train.indices))
        probe = linear.Probe(self.extractor, self.train, settings, self.weights_digest, self.folder)
        return linear.evaluate(probe, self.val, test_sets, protocol)

    def _logreg(self, protocol: LogRegOptions) -> dict[str, Any]:
        val = LabeledFeatures.extract(self.extractor, self.val)
        selection = None
        if protocol.selection_data:
            selection = LabeledFeatures.extract(self.extractor, self._open(protocol.selection_data))
        elif protocol.select_on_val:
            selection = val

        # If C is chosen on a part of the training set, that part is scored by the validation set's metric.
        train = LabeledFeatures.extract(self.extractor, dataclasses.replace(self.train, metric=self.val.metric))
        device = self.dist_ctx.device if protocol.device == "cuda" else torch.device("cpu")
        return logreg.evaluate(train, val, selection, protocol, device)

    def _open(self, data: ScoredData) -> LabeledDataset:
        return self._label(open_files_to_score(data.spec, self.options.config.data), data)

    def _label(self, files: Dataset, data: ScoredData) -> LabeledDataset:
        return label_scored_data(self._images_in(files), data, self.train.classes, self.options.real_labels)

    def _images_in(self, files: Dataset) -> Dataset:
        return cut_into_pieces(files, self.options.config.data, self._channels)

    def _check_ranks_have_same_inputs(self) -> None:
        inputs = (self.weights_digest, str(self.train.dataset.fingerprint), str(self.val.dataset.fingerprint))
        if any(other != inputs for other in self.dist_ctx.all_gather_object(inputs)):
            raise UserError("The machines have different weights or images. Give each the same.")

    def _write(self, result: dict[str, Any]) -> None:
        options = self.options
        content = {
            "version": results.VERSION,
            "protocol": options.protocol.name,
            "weights": options.weights,
            "train_data": options.train_data,
            "val_data": options.val_data.spec,
            **result,
            "preprocessing": dataclasses.asdict(self.extractor.preprocessing),
        }
        results.write_results(self.folder, options.protocol.name, content)

    def _log(self, result: dict[str, Any]) -> None:
        per_class = result["per_class"]
        for name in sorted(per_class, key=per_class.get)[:_WORST_CLASSES_SHOWN]:
            log.info("  %5.1f%%  %s", per_class[name], name)
        details = self.folder / results.LATEST_FILE
        log.info("Top-1 %.2f%%, top-5 %.2f%%. Details: %s", result["top1"], result["top5"], details)


def _open_splits(options: EvaluateOptions) -> splits.Splits:
    settings = options.config.data
    files = open_files(options.train_data, settings)
    if options.is_one_dataset:
        return splits.split_in_two(files, settings.val_fraction)
    return splits.Splits(splits.training_part(files), open_files_to_score(options.val_data.spec, settings))


def _load_backbone(options: EvaluateOptions) -> BackboneWeights:
    backbone = load_for_eval(options.weights, options.config, options.arch_overrides)
    if isinstance(options.protocol, LogRegOptions) and not options.config.evaluation.crop_fraction:
        # The original's logistic regression sees the whole short side of each image.
        return backbone.with_eval_size(image_size=None, crop_fraction=1.0)
    return backbone
