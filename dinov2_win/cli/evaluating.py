"""What each rank does for `evaluate`: score the model and any baseline, and write all that was found."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dinov2_win.config.inheritance import FILTERS, TILES
from dinov2_win.data.datasets.specs import is_bundled
from dinov2_win.data.manifest.account import Account, account_of, announce
from dinov2_win.data.manifest.csv_file import write_manifest
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation import compared_models, image_tables, results
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.findings import Findings
from dinov2_win.evaluation.intervals import Interval
from dinov2_win.evaluation.knn import DEFAULT_K
from dinov2_win.evaluation.options import EvaluateOptions, SegmentationOptions
from dinov2_win.evaluation.outcomes import Classification, Gain, describe, describe_balance
from dinov2_win.evaluation.protocols import OWN_TEST_SPLIT, ClassificationTask, SegmentationTask, Task, read_data
from dinov2_win.evaluation.segmentation.mask_outputs import mask_paths, save_mask
from dinov2_win.evaluation.setup import resources_for, with_inherited
from dinov2_win.system import files, logs, outputs
from dinov2_win.visualization import evaluation_report
from dinov2_win.visualization.image_grids import as_text, encode
from dinov2_win.visualization.page import Page, describe_hardware
from dinov2_win.weights import lineage
from dinov2_win.weights.backbone import BackboneWeights

log = logging.getLogger(__name__)

_WORST_CLASSES_SHOWN = 20
_BEAR_ON_A_SCORE = ("data", "evaluation", "weights")  # the packages whose warnings do


@dataclass
class _Evaluation:
    """All that was found."""

    options: EvaluateOptions
    task: Task
    account: Account
    model: Findings
    baseline: Findings | None = None  # at the model's size
    baseline_at_own_size: Findings | None = None  # if that is another
    warnings: list[str] = dataclasses.field(default_factory=list)


def evaluate(dist_ctx: DistContext, options: EvaluateOptions, folder: Path) -> None:
    """Run the protocol that the options name."""
    logs.log_to_folder(folder, dist_ctx.rank)
    with logs.collecting_warnings(*_BEAR_ON_A_SCORE) as warnings:
        found = _score(dist_ctx, options, folder)
    found.warnings = warnings
    facts = {"Models": [options.weights, *([f"Baseline: {options.baseline}"] if options.baseline else [])]}
    facts |= found.account | {"Hardware": describe_hardware(dist_ctx)}
    if not dist_ctx.is_main:
        return

    verdict = _verdict(found)
    title = f"{options.protocol.title} on {Path(files.plain(options.weights)).name}"
    page = evaluation_report.build_page(title, verdict, facts, found.task.val_images, found.model, found.baseline)
    page.warnings = warnings
    published = results.ResultFiles(folder, options.protocol.name)
    with outputs.staging(folder, "evaluate") as stage:  # The earlier model stays until this one is whole.
        staged = results.ResultFiles(stage, options.protocol.name)
        _write(found, page, staged, folder)
        published.publish(staged)

    per_class = {
        found.model.outcome.classes[label]: own.score for label, own in found.model.outcome.per_class().items()
    }
    for name in sorted(per_class, key=per_class.__getitem__)[:_WORST_CLASSES_SHOWN]:
        log.info("  %5.1f%%  %s", per_class[name], name)
    log.info("%s\nDetails: %s\nReport: %s", "\n".join(verdict), folder / results.LATEST_FILE, published.report)


def _score(dist_ctx: DistContext, options: EvaluateOptions, folder: Path) -> _Evaluation:
    backbone = compared_models.load_model(options)
    baseline = compared_models.load_baseline(options)
    if baseline:
        compared_models.at_size_of(backbone, baseline)  # which may refuse, and should before any work
    options, task = _open_task(dist_ctx, options, backbone, baseline, folder)
    images = {"Training data": task.train_images, "Validation data": task.val_images}
    account = account_of(task.manifest, images, backbone.arch.in_chans)
    announce(account)
    compared_models.warn_if_chosen_on(task.val_images, options.weights, backbone)
    backbone = compared_models.with_range_of(task.train_images, backbone, options)
    resources = resources_for(dist_ctx, options.config, options.batch_size)

    def score(weights: BackboneWeights, progress_folder: Path) -> Findings:
        return task.score(FeatureExtractor(dist_ctx, weights, resources, options.config.data), progress_folder)

    found = _Evaluation(options, task, account, score(backbone, folder))
    if baseline:
        log.info("Scoring the baseline, %s.", options.baseline)
        baseline = compared_models.with_pixels_of(backbone, baseline)
        found.baseline = score(compared_models.at_size_of(backbone, baseline), folder / "baseline")
        own_size = baseline.preprocessing.image_size
        if own_size != backbone.preprocessing.image_size:
            log.info("Scoring it at its own %d pixels too. --image-size sets one size for all.", own_size)
            found.baseline_at_own_size = score(baseline, folder / "baseline" / str(own_size))
    return found


def _open_task(
    dist_ctx: DistContext,
    options: EvaluateOptions,
    backbone: BackboneWeights,
    baseline: BackboneWeights | None,
    folder: Path,
) -> tuple[EvaluateOptions, Task]:
    """Return the options with what the weights pass on, and the images. The main rank has their runs' folders."""
    config = with_inherited(options.config, options.given, options.weights, backbone, (*TILES, *FILTERS))
    models = {options.weights: backbone} | ({options.baseline: baseline} if options.baseline and baseline else {})
    seen = dist_ctx.broadcast_object(lineage.seen_by(models) if dist_ctx.is_main else None)
    options = dataclasses.replace(options, config=config)

    channels = backbone.arch.in_chans
    manifest = read_data(options, channels, seen, folder)
    task: Task
    if isinstance(options.protocol, SegmentationOptions):
        task = SegmentationTask(options, options.protocol, manifest, channels)
    else:
        task = ClassificationTask(options, manifest, channels)
    if dist_ctx.size > 1:
        inputs = [own.digest() for own in (backbone, baseline) if own]
        inputs += [str(images.fingerprint) for images in (task.train_images, task.val_images)]
        if any(other != inputs for other in dist_ctx.all_gather_object(inputs)):
            raise UserError("The machines have different weights or images. Give each the same.")
    return options, task


def _verdict(found: _Evaluation) -> list[str]:
    outcome = found.model.outcome
    size = found.model.extractor.preprocessing.image_size
    word = "Top-1" if isinstance(outcome, Classification) else "mIoU"
    headline = f"{word} {describe(outcome, size)}"
    if isinstance(outcome, Classification) and outcome.has_top5:
        scores = outcome.as_results()
        headline += f", top-5 {scores['top5']:.2f}% ({Interval(*scores['top5_interval'])})"
    if (k := found.model.details.get("headline_k", DEFAULT_K)) != DEFAULT_K:
        headline += f", at k = {k}"
    if found.model.details.get("chosen_on") == "validation":
        headline += ", by the classifier that does best on these very images"
    lines = [f"{headline}."]

    baseline = found.baseline.outcome if found.baseline else None
    if baseline:
        lines.insert(0, f"Against {found.options.baseline}: {Gain.of(outcome, baseline)}.")
        lines.append(f"The baseline has {describe(baseline, size)}.")
    if own := found.baseline_at_own_size:
        score = describe(own.outcome, own.extractor.preprocessing.image_size)
        lines.append(f"At its own size it has {score}. Against that: {Gain.of(outcome, own.outcome)}.")
    for name, test in found.model.tests.items():
        gain = f" Against the baseline: {Gain.of(test, found.baseline.tests[name])}." if found.baseline else ""
        lines.append(f"On {'the test split' if name == OWN_TEST_SPLIT else name}: {word} {describe(test, size)}.{gain}")
    return [*lines, *filter(None, [describe_balance(outcome, baseline), found.task.manifest.overlap])]


def _results(found: _Evaluation, predictor: Path) -> dict[str, Any]:
    options = found.options
    model = found.model

    def gain_over(baseline: Findings) -> dict[str, Any]:
        gain = Gain.of(model.outcome, baseline.outcome)
        return {model.outcome.key: gain.points, "interval": list(gain.interval), "within_noise": gain.is_within_noise}

    content = {
        "version": results.VERSION,
        "protocol": options.protocol.name,
        "weights": options.weights,
        "train_data": options.train_data,
        "val_data": options.val_data.spec,
        **model.as_results(),
        "warnings": found.warnings,
        "account": found.account,
        "preprocessing": dataclasses.asdict(model.extractor.preprocessing),
        "weights_digest": model.model.backbone.digest(),
        "predictor": predictor.name,
    }
    if found.baseline:
        content["baseline"] = {"weights": options.baseline, **found.baseline.as_results()}
        content["gain"] = gain_over(found.baseline)
    if own := found.baseline_at_own_size:
        content["baseline_at_own_size"] = own.as_results() | {"gain": gain_over(own)}
    return content


def _write(found: _Evaluation, page: Page, paths: results.ResultFiles, final_folder: Path) -> None:
    task = found.task
    model = found.model
    model.model.save(paths.predictor)
    if not any(map(is_bundled, (found.options.train_data, found.options.val_data.spec))):
        write_manifest(task.manifest, paths.manifest, final_folder)

    outcome = model.outcome
    if isinstance(task, SegmentationTask):
        mask_files = mask_paths(task.val_images, paths.masks)
        for index, mask in model.masks.items():
            save_mask(mask_files[index], mask)
        picture = evaluation_report.mask_picture(task.val, task.legend, [own for own in (found.baseline, model) if own])
        files.write_atomically(paths.picture, encode(picture, "JPEG"))
        caption = f"The image, its true mask, {'the baseline’s, ' if found.baseline else ''}and this model’s"
        page.pictures = {"Predictions": {caption: as_text(picture)}} | page.pictures
    else:
        assert isinstance(outcome, Classification) and model.ranking, "A classifier ranks classes."
        image_tables.write_predictions(
            paths.predictions, task.val_images, outcome.indices, model.ranking, outcome.classes, outcome.labels[:, 0]
        )
    files.write_atomically(paths.report, page.render())
    paths.write_results(_results(found, paths.predictor))
