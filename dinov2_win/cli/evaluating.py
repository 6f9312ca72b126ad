"""What each rank does for `evaluate`: score the model and any baseline, and write all that was found."""

import dataclasses
import glob
import logging
import math
from pathlib import Path
from typing import Any

from dinov2_win.config import with_values
from dinov2_win.data.datasets import summary
from dinov2_win.data.datasets.specs import locate
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation import image_tables, results
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.findings import Findings
from dinov2_win.evaluation.intervals import Interval
from dinov2_win.evaluation.options import EvaluateOptions, LogRegOptions, SegmentationOptions
from dinov2_win.evaluation.outcomes import Classification, Gain, describe, describe_balance
from dinov2_win.evaluation.protocols import ClassificationTask, SegmentationTask, Task
from dinov2_win.evaluation.segmentation.mask_outputs import mask_paths, save_mask
from dinov2_win.evaluation.setup import load_for_eval, resources_for
from dinov2_win.system import files, logs, outputs
from dinov2_win.visualization import evaluation_report
from dinov2_win.visualization.image_grids import as_text, encode
from dinov2_win.visualization.page import Page, describe_hardware
from dinov2_win.weights.backbone import BackboneWeights

log = logging.getLogger(__name__)

_WORST_CLASSES_SHOWN = 20
_BASELINE_FOLDER = "baseline"  # for its linear probe's progress


def evaluate(dist_ctx: DistContext, options: EvaluateOptions, folder: Path) -> None:
    """Run the protocol that the options name."""
    logs.log_to_folder(folder, dist_ctx.rank)
    options = _without_own_pictures(options, folder)
    backbone = _load_backbone(options)
    baseline_backbone = _load_baseline(options, backbone) if options.baseline else None
    channels = backbone.arch.in_chans
    protocol = options.protocol
    task: Task
    if isinstance(protocol, SegmentationOptions):
        task = SegmentationTask(options, protocol, channels)
    else:
        task = ClassificationTask(options, channels)
    _check_ranks_agree(dist_ctx, task, backbone, baseline_backbone)
    overlap = summary.report_duplicates(*task.files) if dist_ctx.is_main else ""

    resources = resources_for(dist_ctx, options.config, options.batch_size)
    findings = task.score(FeatureExtractor(dist_ctx, backbone, resources, options.config.data), folder)
    baseline = None
    if baseline_backbone:
        log.info("Scoring the baseline, %s.", options.baseline)
        extractor = FeatureExtractor(dist_ctx, baseline_backbone, resources, options.config.data)
        baseline = task.score(extractor, folder / _BASELINE_FOLDER)

    facts = {
        "Models": [options.weights, *([f"Baseline: {options.baseline}"] if baseline else [])],
        "Training data": summary.describe(task.images.train, channels),
        "Validation data": summary.describe(task.images.val, channels),
        "Hardware": describe_hardware(dist_ctx),
    }
    if not dist_ctx.is_main:
        return
    verdict = _verdict(options, findings, baseline)
    title = f"{protocol.title} on {Path(files.plain(options.weights)).name}"
    sentences = [*verdict, overlap] if overlap else verdict
    page = evaluation_report.build_page(title, sentences, facts, task.images.val, findings, baseline)
    published = results.ResultFiles(folder, protocol.name)
    with outputs.staging(folder, "evaluate") as stage:  # The earlier model stays until this one is whole.
        staged = results.ResultFiles(stage, protocol.name)
        _write(options, staged, task, findings, baseline, page)
        published.publish(staged)

    per_class = findings.outcome.as_results()["per_class"]
    for name in sorted(per_class, key=per_class.get)[:_WORST_CLASSES_SHOWN]:
        log.info("  %5.1f%%  %s", per_class[name], name)
    log.info(
        "%s\nDetails: %s\nReport: %s",
        "\n".join(verdict),
        folder / results.LATEST_FILE,
        published.report,
    )


def _without_own_pictures(options: EvaluateOptions, folder: Path) -> EvaluateOptions:
    """If `folder` lies among the images, exclude the masks and pictures that earlier evaluations have left in it."""
    masks = results.ResultFiles(folder, SegmentationOptions.name).masks
    sources = [*locate(options.train_data), *locate(options.val_data.spec)]
    if not masks.exists() or not any(map(folder.is_relative_to, sources)):
        return options
    pattern = f"{glob.escape(files.plain(folder))}/*{masks.name}*"  # It also reaches into earlier-<n>.
    config = with_values(options.config, {"data.exclude": [*options.config.data.exclude, pattern]})
    return dataclasses.replace(options, config=config)


def _load_backbone(options: EvaluateOptions) -> BackboneWeights:
    backbone = load_for_eval(options.weights, options.config, options.arch_overrides)
    sees_whole_images = isinstance(options.protocol, LogRegOptions | SegmentationOptions)  # as in the original
    if sees_whole_images and not options.config.evaluation.crop_fraction:
        return backbone.with_eval_size(image_size=None, crop_fraction=1.0)
    return backbone


def _load_baseline(options: EvaluateOptions, backbone: BackboneWeights) -> BackboneWeights:
    """The baseline sees the same crops at the same size, with its own normalization."""
    assert options.baseline, "There is one."
    try:
        baseline = load_for_eval(options.baseline, options.config, {})
    except UserError:  # The `student` settings describe the model, and the baseline only if it cannot do without.
        baseline = load_for_eval(options.baseline, options.config, options.arch_overrides)
    size = backbone.preprocessing.image_size
    if size % baseline.arch.patch_size:
        common = math.lcm(baseline.arch.patch_size, backbone.arch.patch_size)
        raise UserError(
            f"Both models must see one size, and {size} pixels are no whole number of the baseline's patches. Pass "
            f"--image-size {max(round(size / common), 1) * common}."
        )
    channels = backbone.arch.in_chans
    if baseline.arch.in_chans != channels and {baseline.arch.in_chans, channels} != {1, 3}:
        log.info("Spreading the baseline's first layer over %d bands, as `train` would.", channels)
        return dataclasses.replace(baseline.with_channels(channels), preprocessing=backbone.preprocessing)
    # Deep images are stretched to 8 bits alike, unless the baseline was trained with a range of its own.
    own_range, models_range = baseline.preprocessing.value_range, backbone.preprocessing.value_range
    if own_range and own_range != models_range:
        log.warning("The two models stretch deep images differently. To see the same pixels, set data.value_range.")
    preprocessing = dataclasses.replace(baseline.preprocessing, value_range=own_range or models_range)
    baseline = dataclasses.replace(baseline, preprocessing=preprocessing)
    return baseline.with_eval_size(size, backbone.preprocessing.crop_fraction)


def _check_ranks_agree(dist_ctx: DistContext, task: Task, *backbones: BackboneWeights | None) -> None:
    if dist_ctx.size == 1:
        return
    inputs = [
        *(backbone and backbone.digest() for backbone in backbones),
        *(str(part.fingerprint) for part in task.files),
    ]
    if any(other != inputs for other in dist_ctx.all_gather_object(inputs)):
        raise UserError("The machines have different weights or images. Give each the same.")


def _verdict(options: EvaluateOptions, findings: Findings, baseline: Findings | None) -> list[str]:
    outcome = findings.outcome
    size = findings.extractor.preprocessing.image_size
    if isinstance(outcome, Classification):
        scores = outcome.as_results()
        top5 = f"{scores['top5']:.2f}% ({Interval(*scores['top5_interval'])})"
        lines = [f"Top-1 {describe(outcome, size)}, top-5 {top5}."]
    else:
        lines = [f"mIoU {describe(outcome, size)}."]
    if baseline:
        lines.insert(0, f"Against {options.baseline}: {Gain.of(outcome, baseline.outcome)}.")
        lines.append(f"The baseline has {describe(baseline.outcome, size)}.")
    return [*lines, *filter(None, [describe_balance(outcome, baseline.outcome if baseline else None)])]


def _results(
    options: EvaluateOptions, findings: Findings, baseline: Findings | None, predictor: Path
) -> dict[str, Any]:
    content = {
        "version": results.VERSION,
        "protocol": options.protocol.name,
        "weights": options.weights,
        "train_data": options.train_data,
        "val_data": options.val_data.spec,
        **findings.as_results(),
        "preprocessing": dataclasses.asdict(findings.extractor.preprocessing),
        "weights_digest": findings.model.backbone.digest(),
        "predictor": predictor.name,
    }
    if baseline:
        gain = Gain.of(findings.outcome, baseline.outcome)
        content["baseline"] = {"weights": options.baseline, **baseline.as_results()}
        content["gain"] = {
            findings.outcome.key: gain.points,
            "interval": list(gain.interval),
            "within_noise": gain.is_within_noise,
        }
    return content


def _write(
    options: EvaluateOptions,
    paths: results.ResultFiles,
    task: Task,
    findings: Findings,
    baseline: Findings | None,
    page: Page,
) -> None:
    findings.model.save(paths.predictor)

    outcome = findings.outcome
    if isinstance(task, SegmentationTask):
        mask_files = mask_paths(task.images.val, paths.masks)
        for index, mask in findings.masks.items():
            save_mask(mask_files[index], mask)
        picture = evaluation_report.mask_picture(task.val, task.legend, [own for own in (baseline, findings) if own])
        files.write_atomically(paths.picture, encode(picture, "JPEG"))
        caption = f"The image, its true mask, {'the baseline’s, ' if baseline else ''}and this model’s"
        page.pictures = {"Predictions": {caption: as_text(picture)}} | page.pictures
    else:
        assert isinstance(outcome, Classification) and findings.ranking, "A classifier ranks classes."
        image_tables.write_predictions(
            paths.predictions, task.images.val, outcome.indices, findings.ranking, outcome.classes, outcome.labels[:, 0]
        )
    files.write_atomically(paths.report, page.render())
    paths.write_results(_results(options, findings, baseline, paths.predictor))
