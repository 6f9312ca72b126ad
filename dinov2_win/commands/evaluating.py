"""What each rank does for `evaluate`: score the model and any baseline, and write all that was found."""

import dataclasses
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dinov2_win.commands.evaluate import EvaluateRequest
from dinov2_win.config import Config, flatten
from dinov2_win.config.inheritance import FILTERS, TILES, Given
from dinov2_win.data.datasets.specs import is_bundled
from dinov2_win.data.manifest.account import Account, account_of, announce
from dinov2_win.data.manifest.csv_file import write_manifest
from dinov2_win.data.manifest.manifest import Manifest
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation import setup
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.scored_data import OWN_TEST_SPLIT
from dinov2_win.evaluation.scores import Gain, describe, describe_balance
from dinov2_win.evaluation.stored_model import SETTINGS_TO_REPEAT, StoredModel
from dinov2_win.evaluation.tasks import ClassificationTask, Findings, SegmentationTask, Task
from dinov2_win.inference import image_tables
from dinov2_win.inference.prediction import mask_paths, save_mask
from dinov2_win.reports import evaluation_report
from dinov2_win.reports.image_grids import as_text, encode
from dinov2_win.reports.page import Page, describe_hardware
from dinov2_win.storage import evaluation_folder, lineage
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.storage.evaluation_folder import ResultFiles
from dinov2_win.system import files, logs, outputs

log = logging.getLogger(__name__)

_WORST_CLASSES_SHOWN = 20
_BEAR_ON_A_SCORE = ("data", "evaluation", "storage")  # the packages whose warnings do


@dataclass
class _Evaluation:
    """All that was found."""

    request: EvaluateRequest
    config: Config  # with what the weights have passed on
    manifest: Manifest
    task: Task
    account: Account
    model: Findings
    baseline: Findings | None = None  # at the model's size
    baseline_at_own_size: Findings | None = None  # if that is another
    warnings: list[str] = dataclasses.field(default_factory=list)


@setup.within_free_memory
def evaluate(dist_ctx: DistContext, request: EvaluateRequest, given: Given, folder: Path) -> None:
    """Run the probe that the request names."""
    logs.log_to_folder(folder, dist_ctx.rank)
    with logs.collecting_warnings(*_BEAR_ON_A_SCORE) as warnings:
        found = _score(dist_ctx, request, given, folder)
    found.warnings = warnings
    neighbors = [found.task.neighbors(own) if own else None for own in (found.baseline, found.model)]
    facts = {"Models": [request.weights, *([f"Baseline: {request.baseline}"] if request.baseline else [])]}
    facts |= found.account | {"Hardware": describe_hardware(dist_ctx)}
    if not dist_ctx.is_main:
        return

    verdict = _verdict(found)
    title = f"{request.probe.title} on {Path(files.plain(request.weights)).name}"
    page = evaluation_report.build_page(
        title, verdict, facts, found.task.val.images, found.model, found.baseline, neighbors
    )
    page.warnings = warnings
    published = ResultFiles(folder, request.probe.name)
    with outputs.staging(folder, "evaluate") as stage:  # The earlier model stays until this one is whole.
        staged = ResultFiles(stage, request.probe.name)
        _write(found, page, staged, folder)
        published.publish(staged)

    per_class = {
        found.model.outcome.classes[label]: own.score for label, own in found.model.outcome.per_class().items()
    }
    for name in sorted(per_class, key=per_class.__getitem__)[:_WORST_CLASSES_SHOWN]:
        log.info("  %5.1f%%  %s", per_class[name], name)
    log.info(
        "%s\nDetails: %s\nReport: %s", "\n".join(verdict), folder / evaluation_folder.LATEST_FILE, published.report
    )


def _score(dist_ctx: DistContext, request: EvaluateRequest, given: Given, folder: Path) -> _Evaluation:
    probe = request.probe
    backbone = setup.load_model(request.weights, given, probe)
    models = {request.weights: backbone}
    baseline = None
    if request.baseline:
        baseline = models[request.baseline] = setup.load_baseline(request.baseline, given, probe)
        setup.at_size_of(backbone, baseline)  # which may refuse, and should before any work
    config = setup.with_inherited(given, request.weights, backbone, (*TILES, *FILTERS))

    channels = backbone.arch.in_chans
    seen = dist_ctx.broadcast_object(lineage.seen_by(models) if dist_ctx.is_main else None)  # It has the runs' folders.
    data = dataclasses.replace(
        request.data_request(config), channels=channels, seen=seen, given=given.keys, output=folder
    )
    manifest = read_manifest(data)
    task = (SegmentationTask if data.by_masks else ClassificationTask).open(
        manifest, request.scored_sets, config.data, channels
    )
    _check_machines_agree(dist_ctx, models.values(), task)
    account = account_of(manifest, {"Training data": task.train.images, "Validation data": task.val.images}, channels)
    announce(account)
    setup.warn_if_chosen_on(task.val.images, request.weights, backbone)
    backbone = setup.with_range_of(task.train.images, backbone, config.data)
    resources = setup.resources_for(dist_ctx, config, request.batch_size)

    def score(weights: BackboneWeights, progress_folder: Path) -> Findings:
        return task.run(
            probe, FeatureExtractor(dist_ctx, weights, resources, config.data), progress_folder, keeps_masks=True
        )

    found = _Evaluation(request, config, manifest, task, account, score(backbone, folder))
    if baseline:
        log.info("Scoring the baseline, %s.", request.baseline)
        baseline = setup.with_pixels_of(backbone, baseline)
        found.baseline = score(setup.at_size_of(backbone, baseline), folder / "baseline")
        own_size = baseline.preprocessing.image_size
        if own_size != backbone.preprocessing.image_size:
            log.info("Scoring it at its own %d pixels too. --image-size sets one size for all.", own_size)
            found.baseline_at_own_size = score(baseline, folder / "baseline" / str(own_size))
    return found


def _check_machines_agree(dist_ctx: DistContext, models: Iterable[BackboneWeights], task: Task) -> None:
    if dist_ctx.size > 1:
        inputs = [own.digest() for own in models] + [str(part.images.fingerprint) for part in (task.train, task.val)]
        if any(other != inputs for other in dist_ctx.all_gather_object(inputs)):
            raise UserError("The machines have different weights or images. Give each the same.")


def _verdict(found: _Evaluation) -> list[str]:
    outcome = found.model.outcome
    size = found.model.extractor.preprocessing.image_size
    word = outcome.word
    headline = [f"{word} {describe(outcome, size)}", outcome.side_score(), found.model.fitted.remark]
    lines = [", ".join(filter(None, headline)) + "."]

    baseline = found.baseline.outcome if found.baseline else None
    if baseline:
        lines.insert(0, f"Against {found.request.baseline}: {Gain.of(outcome, baseline)}.")
        lines.append(f"The baseline has {describe(baseline, size)}.")
    if own := found.baseline_at_own_size:
        score = describe(own.outcome, own.extractor.preprocessing.image_size)
        lines.append(f"At its own size it has {score}. Against that: {Gain.of(outcome, own.outcome)}.")
    for name, test in found.model.tests.items():
        gain = f" Against the baseline: {Gain.of(test, found.baseline.tests[name])}." if found.baseline else ""
        lines.append(f"On {'the test split' if name == OWN_TEST_SPLIT else name}: {word} {describe(test, size)}.{gain}")
    return [*lines, *filter(None, [describe_balance(outcome, baseline), found.manifest.overlap])]


def _results(found: _Evaluation, predictor: Path) -> dict[str, Any]:
    request = found.request
    model = found.model

    def gain_over(baseline: Findings) -> dict[str, Any]:
        gain = Gain.of(model.outcome, baseline.outcome)
        return {model.outcome.key: gain.points, "interval": list(gain.interval), "within_noise": gain.is_within_noise}

    content = {
        "version": evaluation_folder.VERSION,
        "protocol": request.probe.name,
        "weights": request.weights,
        "train_data": request.data or request.train_data,
        "val_data": request.data or request.val_data,
        **model.as_results(),
        "warnings": found.warnings,
        "account": found.account,
        "preprocessing": dataclasses.asdict(model.extractor.preprocessing),
        "weights_digest": model.extractor.backbone.digest(),
        "predictor": predictor.name,
    }
    if found.baseline:
        content["baseline"] = {"weights": request.baseline, **found.baseline.as_results()}
        content["gain"] = gain_over(found.baseline)
    if own := found.baseline_at_own_size:
        content["baseline_at_own_size"] = own.as_results() | {"gain": gain_over(own)}
    return content


def _write(found: _Evaluation, page: Page, paths: ResultFiles, final_folder: Path) -> None:
    task = found.task
    model = found.model
    images = task.val.images
    settings = {key: value for key, value in flatten(found.config).items() if key in SETTINGS_TO_REPEAT}
    if model.val.masks:  # Blank tiles have been scored, so they are predicted too.
        settings["data.min_tile_contrast"] = 0
    stored = StoredModel(model.extractor.backbone, model.fitted.head, settings=settings, **task.for_predicting())
    stored.save(paths.predictor)
    request = found.request
    if not any(map(is_bundled, filter(None, [request.data, request.train_data, request.val_data]))):
        write_manifest(found.manifest, paths.manifest, final_folder)

    if stored.legend:
        mask_files = mask_paths(images, paths.masks)
        for index, mask in model.val.masks.items():
            save_mask(mask_files[index], mask)
        picture = evaluation_report.mask_picture(
            task.val, stored.legend, [own for own in (found.baseline, model) if own]
        )
        files.write_atomically(paths.picture, encode(picture, "JPEG"))
        caption = f"The image, its true mask, {'the baseline’s, ' if found.baseline else ''}and this model’s"
        page.pictures = {"Predictions": {caption: as_text(picture)}} | page.pictures
    if model.val.ranking:
        indices = model.outcome.indices
        truth = task.val.labels[indices, 0]
        image_tables.write_predictions(
            paths.predictions, images, indices, model.val.ranking, model.outcome.classes, truth
        )
    files.write_atomically(paths.report, page.render())
    paths.write_results(_results(found, paths.predictor))
