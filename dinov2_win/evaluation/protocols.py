"""What each rank does for `evaluate`: open the inputs, run one protocol, and write its results."""

import dataclasses
import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from dinov2_win.config import Config
from dinov2_win.data.specs import open_dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation import knn, linear, logreg
from dinov2_win.evaluation.classifiers import RATES
from dinov2_win.evaluation.features import FeatureExtractor, Features
from dinov2_win.evaluation.metrics import LabeledDataset, read_class_mapping, read_label_lists
from dinov2_win.evaluation.results import LATEST, keep_earlier, protocol_file, write_results
from dinov2_win.evaluation.setup import load_for_eval, resources_for
from dinov2_win.system import files, logs

log = logging.getLogger(__name__)

RESULTS_VERSION = 1


def evaluate(dist_ctx: DistContext, args: Namespace, config: Config, arch_overrides: dict[str, Any]) -> None:
    folder = files.writable_folder(args.output_dir)
    logs.log_to_folder(folder, dist_ctx.rank)
    train = LabeledDataset.of(open_dataset(args.train_data))
    val = _labeled(args, args.val_data, train, args.metric_type, args.val_class_mapping_fpath)
    backbone = load_for_eval(args.weights, config, arch_overrides)
    if args.protocol == "logreg" and not config.evaluation.crop_fraction:
        backbone = backbone.with_eval_size(None, crop_fraction=1.0)
    digest = backbone.digest()
    inputs = (digest, str(train.dataset.fingerprint), str(val.dataset.fingerprint))
    if len(set(dist_ctx.all_gather_object(inputs))) > 1:
        raise UserError("The machines have different weights or images. Give each the same.")
    extractor = FeatureExtractor(dist_ctx, backbone, resources_for(dist_ctx, config, args.batch_size), config.data)
    log.info("Evaluating on %d training and %d validation images.", len(train.indices), len(val.indices))

    def features(labeled: LabeledDataset) -> Features:
        return extractor.features(labeled.dataset, labeled.indices, for_probe=args.protocol == "linear")

    if args.protocol == "knn":
        settings = (args.nb_knn, args.temperature, args.n_per_class_list, args.n_tries)
        result = knn.evaluate(dist_ctx, features(train), train, features(val), val, *settings)
    elif args.protocol == "logreg":
        train = dataclasses.replace(train, metric=val.metric)
        validation = (features(val), val)
        selection = validation if args.finetune_on_val else None
        if args.finetune_dataset_str:
            extra = _labeled(args, args.finetune_dataset_str, train, args.metric_type, None)
            selection = (features(extra), extra)
        device = dist_ctx.device if args.train_features_device == "cuda" else torch.device("cpu")
        fitting = (device, getattr(torch, args.train_dtype), args.max_train_iters)
        result = logreg.evaluate((features(train), train), validation, selection, *fitting)
    else:
        result = _linear(args, extractor, train, val, digest, folder)

    if dist_ctx.is_main:
        about = {"version": RESULTS_VERSION, "protocol": args.protocol, "weights": args.weights}
        about |= {"train_data": args.train_data, "val_data": args.val_data}
        preprocessing = {"preprocessing": dataclasses.asdict(backbone.preprocessing)}
        write_results(folder, args.protocol, about | result | preprocessing)
    for name, accuracy in sorted(result["per_class"].items(), key=lambda item: item[1])[:20]:
        log.info("  %5.1f%%  %s", accuracy, name)
    log.info("Top-1 %.2f%%, top-5 %.2f%%. Details: %s", result["top1"], result["top5"], folder / "results.json")


def _labeled(args: Namespace, spec: str, train: LabeledDataset, metric: str, mapping: str | None) -> LabeledDataset:
    dataset = open_dataset(spec)
    if metric == "imagenet_real_accuracy" and args.real_labels:
        lists = read_label_lists(files.full_path(args.real_labels), dataset, len(train.classes))
        return LabeledDataset(dataset, train.classes, lists, metric)
    if metric == "imagenet_real_accuracy":
        log.warning("Without --real-labels, each image's folder is its only right answer.")
    if mapping is None:
        return LabeledDataset.of(dataset, train.classes, metric)
    columns = read_class_mapping(files.full_path(mapping), dataset, len(train.classes))
    return dataclasses.replace(LabeledDataset.of(dataset, dataset.classes, metric), columns=columns)


def _linear(
    args: Namespace, extractor: FeatureExtractor, train: LabeledDataset, val: LabeledDataset, digest: str, folder: Path
) -> dict[str, Any]:
    specs = args.test_datasets
    metrics = args.test_metric_types or [args.metric_type] * len(specs)
    mappings = args.test_class_mapping_fpaths or [None] * len(specs)
    if not len(specs) == len(metrics) == len(mappings):
        raise UserError("Give one metric type and one class mapping for each of --test-datasets, or none at all.")
    tests = {spec: _labeled(args, spec, train, *rest) for spec, *rest in zip(specs, metrics, mappings)}

    size = args.batch_size or linear.Protocol.batch_size
    length = linear.Protocol.epoch_length
    if args.quick:  # ten epochs then make 100 passes, within limits
        length = max(50, min(length, 10 * len(train.indices) // size))
    protocol = linear.Protocol(args.epochs, args.epoch_length or length, size, args.learning_rates or RATES, args.quick)
    probe = linear.Probe(extractor, train, protocol, digest)
    path = folder / linear.STATE_FILE
    if args.classifier_fpath and (args.no_resume or not extractor.dist_ctx.broadcast_object(path.exists())):
        probe.resume(files.full_path(args.classifier_fpath), any_settings=True)
    elif not args.no_resume:
        probe.resume(path)
    if extractor.dist_ctx.is_main and probe.step == 0 and path.exists():
        earlier, latest = folder / protocol_file("linear"), folder / LATEST
        is_copy = earlier.exists() and latest.exists() and earlier.read_bytes() == latest.read_bytes()
        keep_earlier(folder, [path, earlier, latest] if is_copy else [path, earlier])
    val_features = extractor.features(val.dataset, val.indices, for_probe=True)
    probe.fit(path, val, val_features, args.eval_period_iterations)

    scores, descriptions = probe.scores(val, val_features), probe.classifiers.descriptions
    best = max(range(len(scores)), key=lambda index: scores[index]["top1"])
    return scores[best] | {
        "best_classifier": descriptions[best],
        "classifiers": [about | {"top1": score["top1"]} for about, score in zip(descriptions, scores)],
        "tests": {
            spec: probe.scores(test, extractor.features(test.dataset, test.indices, for_probe=True))[best]
            for spec, test in tests.items()
        },
    }
