"""What each rank does for `fit`: fit a head, hold any fine-tuned model against it, and write the better one."""

import dataclasses
import hashlib
import logging
from pathlib import Path
from typing import Any

from dinov2_win.commands.assessment import Assessment, Subject
from dinov2_win.commands.fit import NO_BASELINE, FitRequest
from dinov2_win.config import flatten, with_values
from dinov2_win.config.inheritance import FILTERS, TILES, Given
from dinov2_win.data.manifest.request import DataRequest
from dinov2_win.data.manifest.splitting import selection_of
from dinov2_win.data.manifest.targets import ANOMALY, SEGMENT
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation import setup
from dinov2_win.evaluation.fitting.probes import RECIPES
from dinov2_win.evaluation.probes.base import Fitted
from dinov2_win.evaluation.scored_data import ScoredData, ScoredSets
from dinov2_win.evaluation.scores import Gain, describe
from dinov2_win.evaluation.stored_model import StoredModel
from dinov2_win.evaluation.tasks import Task
from dinov2_win.methods.supervised import tuned_model
from dinov2_win.reports import fit_report
from dinov2_win.storage import lineage
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.storage.evaluation_folder import FINE_TUNING
from dinov2_win.storage.locate import TEACHER_FILE, locate_weights
from dinov2_win.system import files, logs
from dinov2_win.system.text import counted

log = logging.getLogger(__name__)

_ANOMALY_SIZE = 448  # Defects are small.
_FEWEST_TO_CHOOSE_BY = 20  # groups
_STARTS = ".starts"  # the folder of the frozen models that fine-tuning has started from


@setup.within_free_memory
def prepare(
    dist_ctx: DistContext, request: FitRequest, given: Given, folder: Path
) -> tuple[Path, dict[str, Any], DataRequest]:
    """Fit the head that fine-tuning starts from. Return its file, the run's settings that follow, and the data."""
    logs.log_to_folder(folder, dist_ctx.rank)
    assessment = _open(dist_ctx, dataclasses.replace(request, baseline=NO_BASELINE), given, folder)
    backbone = assessment.backbone
    task = _selection_task(assessment)
    # A run knows its start by this name, and so does not resume from other weights, views or labels.
    identity = (backbone.digest(), backbone.preprocessing, str(task.train.fingerprint), task.for_predicting())
    path = folder / _STARTS / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.safetensors"
    if not dist_ctx.broadcast_object(path.exists()):
        log.info("Fitting the head that fine-tuning starts from.")
        probe = RECIPES[given.config.data.task].probe()
        head = probe.fit(task, assessment.extractor(backbone), folder).head
        with failing_together(dist_ctx):
            if dist_ctx.is_main:
                files.writable_folder(path.parent)
                StoredModel(backbone, head, settings={}, **task.for_predicting()).save(path)

    values = flatten(assessment.config)
    preprocessing = backbone.preprocessing
    settings = {key: values[key] for key in ("data.task", *TILES, *FILTERS)} | {
        "student.pretrained_weights": files.plain(path),
        "crops.global_crops_size": preprocessing.image_size,
        "data.stretch_each_image": preprocessing.stretch_each_image,
        "evaluation.image_size": preprocessing.image_size,
        "evaluation.crop_fraction": preprocessing.crop_fraction,
        "evaluation.squeeze": preprocessing.squeezes,
        "evaluation.knn_every": 0,
    }
    return path, settings, assessment.data


@setup.within_free_memory
def fit(dist_ctx: DistContext, request: FitRequest, given: Given, folder: Path, start: Path | None) -> None:
    """Fit on frozen features. With a `start`, the run that began there is complete, and may have done better."""
    logs.log_to_folder(folder, dist_ctx.rank)
    with Assessment.collecting_warnings() as warnings:
        assessment = _open(dist_ctx, request, given, folder, is_announced=not start)
        probe = RECIPES[given.config.data.task].probe
        assessment.score(probe(has_curve=True), baselines_probe=probe())
        curve = assessment.task.learning_curve(assessment.model)
        assessment.results["task"] = given.config.data.task
        assessment.results["curve"] = [{"labels": count} | own.summary() for count, own in curve]
        assessment.conclusion += fit_report.describe_curve(curve)
        if start:
            _hold_fine_tuned_against_frozen(assessment, StoredModel.load(start), folder / FINE_TUNING / TEACHER_FILE)
    assessment.publish(warnings, lambda page: fit_report.extend(page, assessment.task, assessment.model, curve))
    if dist_ctx.is_main:
        log.info("To use the model, give %s as --model to `predict` or to `export`.", folder)


def _open(
    dist_ctx: DistContext, request: FitRequest, given: Given, folder: Path, is_announced: bool = True
) -> Assessment:
    task = given.config.data.task
    evaluation = given.config.evaluation
    # A central crop could cut the evidence off. Segmenters take windows, and need neither.
    squeezes = (
        evaluation.squeeze if evaluation.squeeze is not None else task != SEGMENT and not evaluation.crop_fraction
    )
    given = given._replace(config=with_values(given.config, {"evaluation.squeeze": squeezes}))
    probe = RECIPES[task].probe()
    backbone = _at_its_size(setup.load_model(request.weights, given, probe), given)
    name = dist_ctx.broadcast_object(_baseline_of(request, backbone) if dist_ctx.is_main else None)
    baseline = _at_its_size(setup.load_baseline(name, given, probe), given) if name else None

    data = request.data_request(given.config)
    sets = ScoredSets(ScoredData(request.val_data or request.data), with_test_split=request.test)
    subject = Subject(probe.name, probe.title, request.weights, name, request.batch_size, sets)
    return Assessment(dist_ctx, subject, given, folder, backbone, baseline, data, RECIPES[task].task, is_announced)


def _at_its_size(backbone: BackboneWeights, given: Given) -> BackboneWeights:
    stretches_to = backbone.trained_size * (2 if backbone.arch.rope_base else 1)  # Such positions are trained so.
    is_larger = given.config.data.task == ANOMALY and stretches_to >= _ANOMALY_SIZE
    if given.config.evaluation.image_size or not is_larger:
        return backbone
    return backbone.with_eval_size(_ANOMALY_SIZE // backbone.arch.patch_size * backbone.arch.patch_size)


def _baseline_of(request: FitRequest, backbone: BackboneWeights) -> str | None:
    if request.baseline:
        return None if request.baseline == NO_BASELINE else request.baseline
    origin = lineage.origin_of(request.weights, backbone)
    try:
        return origin if origin and locate_weights(origin) else None
    except UserError as error:
        log.warning("Going without the baseline, %s: %s", origin, error)
        return None


def _selection_task(assessment: Assessment) -> Task:
    """Return the task on a few training images that fine-tuning does not see, by which the better model is chosen."""
    small = assessment.open_task(selection_of(assessment.manifest))
    return dataclasses.replace(assessment.task, train=small.train, val=small.val, tests={})


def _hold_fine_tuned_against_frozen(assessment: Assessment, start: StoredModel, result: Path) -> None:
    """The choice is made on training images, so that the reported score is not the better of two."""
    frozen = assessment.model
    model = tuned_model(start, result)
    extractor = assessment.extractor(model.backbone)
    with logs.silenced():
        selection = _selection_task(assessment)
    before = selection.score(start.head, frozen.extractor, selection.val).outcome
    after = selection.score(model.head, extractor, selection.val).outcome
    tuned = assessment.task.assess(Fitted(model.head, {}), extractor, keeps_masks=True)
    is_kept = not after.score < before.score  # With few images ties are common, and fine-tuning was asked for.
    set_aside = counted(len(after.indices), "training image")
    if after.group_count < _FEWEST_TO_CHOOSE_BY:
        log.warning("The choice between the two models rests on only %s.", set_aside)

    size = extractor.preprocessing.image_size
    gain = Gain.of(tuned.outcome, frozen.outcome)
    assessment.conclusion[:0] = [
        f"Fine-tuning against the frozen head: {gain}. It has {describe(tuned.outcome, size)}, and the frozen head "
        f"{frozen.outcome.score:.2f}%.",
        f"The {'fine-tuned' if is_kept else 'frozen'} model is kept: on {set_aside} set aside for this choice, "
        f"fine-tuning has {after.score:.2f}%, against {before.score:.2f}%.",
    ]
    assessment.results |= {
        "kept": "fine_tuned" if is_kept else "frozen",
        "frozen": frozen.as_results(),
        "fine_tuned": tuned.as_results() | {"gain": gain.as_results(tuned.outcome)},
        "selection": {"images": len(after.indices), "frozen": before.summary(), "fine_tuned": after.summary()},
    }
    if is_kept:
        assessment.model = tuned
        assessment.subject = assessment.subject._replace(title=f"{assessment.subject.title}, fine-tuned,")
