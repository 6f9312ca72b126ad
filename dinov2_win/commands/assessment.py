"""What `evaluate` and `fit` share: scoring a model and any baseline on one task, and writing all that was found."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from dinov2_win.config import flatten
from dinov2_win.config.inheritance import FILTERS, TILES, Given
from dinov2_win.data.datasets.specs import is_bundled
from dinov2_win.data.manifest.account import account_of, announce
from dinov2_win.data.manifest.csv_file import write_manifest
from dinov2_win.data.manifest.manifest import Manifest
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation import setup
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.probes.base import Probe
from dinov2_win.evaluation.scored_data import OWN_TEST_SPLIT, ScoredSets
from dinov2_win.evaluation.scores import Gain, describe, describe_balance, describe_sample
from dinov2_win.evaluation.stored_model import SETTINGS_TO_REPEAT, StoredModel
from dinov2_win.evaluation.tasks import Findings, Task
from dinov2_win.inference import image_tables
from dinov2_win.inference.mask_files import mask_paths, save_mask
from dinov2_win.reports import evaluation_report
from dinov2_win.reports.image_grids import as_text, encode
from dinov2_win.reports.page import Page, describe_hardware
from dinov2_win.storage import evaluation_folder, licenses, lineage
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.storage.evaluation_folder import ResultFiles
from dinov2_win.system import files, logs, outputs

log = logging.getLogger(__name__)

_WORST_CLASSES_SHOWN = 20


class Subject(NamedTuple):
    """What is assessed, as the user has named it."""

    protocol: str
    title: str
    weights: str
    baseline: str | None
    batch_size: int | None
    sets: ScoredSets


class Assessment:
    """Opens the data as it is made. All ranks make the same calls: `score`, and then `publish`."""

    model: Findings

    def __init__(
        self,
        dist_ctx: DistContext,
        subject: Subject,
        given: Given,
        folder: Path,
        backbone: BackboneWeights,
        baseline: BackboneWeights | None,
        data: DataRequest,
        kind_of_task: Any,
        is_announced: bool = True,
    ) -> None:
        self.subject = subject
        self.results: dict[str, Any] = {}  # further entries of results.json
        self.conclusion: list[str] = []  # further sentences of the verdict
        self._dist_ctx = dist_ctx
        self._folder = folder
        self._kind_of_task = kind_of_task
        self._baseline_weights = baseline
        self._baseline: Findings | None = None  # at the model's size
        self._baseline_at_own_size: Findings | None = None  # if that is another

        models = {subject.weights: backbone}
        if subject.baseline and baseline:
            models[subject.baseline] = baseline
            setup.at_size_of(backbone, baseline)  # which may refuse, and should before any work
        self.config = setup.with_inherited(given, subject.weights, backbone, (*TILES, *FILTERS))
        seen = dist_ctx.broadcast_object(lineage.seen_by(models) if dist_ctx.is_main else None)  # It has the runs.
        channels = backbone.arch.in_chans
        self.data = dataclasses.replace(
            data, settings=self.config.data, channels=channels, seen=seen, given=given.keys, output=folder
        )
        self.manifest = read_manifest(self.data)
        self.task = task = self.open_task(self.manifest, subject.sets)
        self._check_machines_agree(list(models.values()))
        parts = {"Training data": task.train.images, "Validation data": task.val.images}
        self._account = account_of(self.manifest, parts, channels)
        if is_announced:
            announce(self._account)
        setup.warn_if_chosen_on(task.val.images, subject.weights, backbone)
        self.backbone = setup.with_range_of(task.train.images, backbone, self.config.data)
        self._resources = setup.resources_for(dist_ctx, self.config, subject.batch_size)

    @staticmethod
    def collecting_warnings() -> contextlib.AbstractContextManager[list[str]]:
        """Yield a list that gets the warnings of the block that bear on a score."""
        return logs.collecting_warnings("data", "evaluation", "storage", "commands.fitting")

    def open_task(self, manifest: Manifest, sets: ScoredSets | None = None) -> Task:
        """Return the task of this kind that a manifest holds."""
        sets = sets or ScoredSets(self.subject.sets.val)
        return self._kind_of_task.open(manifest, sets, self.config.data, self.data.channels)

    def extractor(self, weights: BackboneWeights) -> FeatureExtractor:
        """Return what computes the features of some weights."""
        return FeatureExtractor(self._dist_ctx, weights, self._resources, self.config.data)

    def score(self, probe: Probe, baselines_probe: Probe | None = None) -> None:
        """Fit and score the probe on the model, and on any baseline."""
        self.model = self.task.run(probe, self.extractor(self.backbone), self._folder, keeps_masks=True)
        if not self._baseline_weights or not self.model.outcome.has_score:
            return

        def score_baseline(weights: BackboneWeights, folder: Path) -> Findings:
            return self.task.run(baselines_probe or probe, self.extractor(weights), folder, keeps_masks=True)

        log.info("Scoring the baseline, %s.", self.subject.baseline)
        baseline = setup.with_pixels_of(self.backbone, self._baseline_weights)
        self._baseline = score_baseline(setup.at_size_of(self.backbone, baseline), self._folder / "baseline")
        own_size = baseline.preprocessing.image_size
        if own_size != self.backbone.preprocessing.image_size:
            log.info("Scoring it at its own %d pixels too. --image-size sets one size for all.", own_size)
            self._baseline_at_own_size = score_baseline(baseline, self._folder / "baseline" / str(own_size))

    def publish(self, warnings: list[str], extend: Callable[[Page], None] | None = None) -> None:
        """Write the model, the results and the report, which `extend` may fill in place of the usual pictures."""
        subject = self.subject
        compared = (self._baseline, self.model)
        neighbors = [self.task.neighbors(own) if own and not extend else None for own in compared]
        facts = {"Models": [subject.weights, *([f"Baseline: {subject.baseline}"] if self._baseline else [])]}
        facts |= self._account | {"Hardware": describe_hardware(self._dist_ctx)}
        if not self._dist_ctx.is_main:
            return

        verdict = self._verdict()
        title = f"{subject.title} on {Path(files.plain(subject.weights)).name}"
        page = evaluation_report.scores_page(title, verdict, facts, self.model, self._baseline)
        page.warnings = warnings
        if extend:
            extend(page)
        else:
            evaluation_report.add_features(page, self.task.val.images, compared, neighbors)
        published = ResultFiles(self._folder, subject.protocol)
        with outputs.staging(self._folder, "evaluate") as stage:  # The earlier model stays until this one is whole.
            staged = ResultFiles(stage, subject.protocol)
            self._write(page, staged)
            published.publish(staged)
        licenses.leave_notices(self.model.extractor.backbone.licenses, self._folder)

        outcome = self.model.outcome
        per_class = {outcome.classes[label]: own.score for label, own in outcome.per_class().items()}
        for name in sorted(per_class, key=per_class.__getitem__)[:_WORST_CLASSES_SHOWN]:
            log.info("  %5.1f%%  %s", per_class[name], name)
        details = self._folder / evaluation_folder.LATEST_FILE
        log.info("%s\nDetails: %s\nReport: %s", "\n".join(verdict), details, published.report)

    def _check_machines_agree(self, models: list[BackboneWeights]) -> None:
        if self._dist_ctx.size > 1:
            parts = (self.task.train, self.task.val)
            inputs = [own.digest() for own in models] + [str(part.images.fingerprint) for part in parts]
            if any(other != inputs for other in self._dist_ctx.all_gather_object(inputs)):
                raise UserError("The machines have different weights or images. Give each the same.")

    def _verdict(self) -> list[str]:
        outcome = self.model.outcome
        size = self.model.extractor.preprocessing.image_size
        word = outcome.word
        score = f"{word} {describe(outcome, size)}"
        if not outcome.has_score:
            score = f"{word} cannot be taken on images that are all of one kind ({describe_sample(outcome, size)})"
        lines = [", ".join(filter(None, [score, outcome.side_score(), self.model.fitted.remark])) + "."]

        baseline = self._baseline
        if baseline:
            lines.insert(0, f"Against {self.subject.baseline}: {Gain.of(outcome, baseline.outcome)}.")
            lines.append(f"The baseline has {describe(baseline.outcome, size)}.")
        if own := self._baseline_at_own_size:
            score = describe(own.outcome, own.extractor.preprocessing.image_size)
            lines.append(f"At its own size it has {score}. Against that: {Gain.of(outcome, own.outcome)}.")
        for name, test in self.model.tests.items():
            gain = f" Against the baseline: {Gain.of(test, baseline.tests[name])}." if baseline else ""
            place = "the test split" if name == OWN_TEST_SPLIT else name
            lines.append(f"On {place}: {word} {describe(test, size)}.{gain}")
        balance = describe_balance(outcome, baseline.outcome if baseline else None)
        return [*lines, *self.conclusion, *filter(None, [balance, self.manifest.overlap])]

    def _results(self, predictor: Path, page: Page) -> dict[str, Any]:
        model = self.model

        def gain_over(baseline: Findings) -> dict[str, Any]:
            return Gain.of(model.outcome, baseline.outcome).as_results(model.outcome)

        content = {
            "version": evaluation_folder.VERSION,
            "protocol": self.subject.protocol,
            "weights": self.subject.weights,
            "train_data": self.data.data,
            "val_data": self.data.val_data or self.data.data,
            **model.as_results(),
            **self.results,
            "verdict": page.verdict,
            "warnings": page.warnings,
            "account": self._account,
            "preprocessing": dataclasses.asdict(model.extractor.preprocessing),
            "weights_digest": model.extractor.backbone.digest(),
            "predictor": predictor.name,
        }
        if self._baseline:
            content["baseline"] = {"weights": self.subject.baseline, **self._baseline.as_results()}
            content["gain"] = gain_over(self._baseline)
        if own := self._baseline_at_own_size:
            content["baseline_at_own_size"] = own.as_results() | {"gain": gain_over(own)}
        return content

    def _write(self, page: Page, paths: ResultFiles) -> None:
        task = self.task
        model = self.model
        images = task.val.images
        settings = {key: value for key, value in flatten(self.config).items() if key in SETTINGS_TO_REPEAT}
        if model.val.masks:  # Blank tiles have been scored, so they are predicted too.
            settings["data.min_tile_contrast"] = 0
        head = task.finished_head(model.fitted.head, model.outcome)
        stored = StoredModel(model.extractor.backbone, head, settings=settings, **task.for_predicting())
        stored.save(paths.predictor)
        if not any(map(is_bundled, filter(None, [self.data.data, self.data.val_data]))):
            write_manifest(self.manifest, paths.manifest, self._folder)

        if stored.legend:
            mask_files = mask_paths(images, paths.masks)
            for index, mask in model.val.masks.items():
                save_mask(mask_files[index], mask)
            models = [own for own in (self._baseline, model) if own]
            picture = evaluation_report.mask_picture(task.val, stored.legend, models)
            files.write_atomically(paths.picture, encode(picture, "JPEG"))
            caption = f"The image, its true mask, {'the baseline’s, ' if self._baseline else ''}and this model’s"
            page.pictures = {"Predictions": {caption: as_text(picture)}} | page.pictures
        if model.val.answers:
            indices = model.outcome.indices
            image_tables.write_predictions(paths.predictions, images, indices, model.val.answers, model.val.truth)
        files.write_atomically(paths.report, page.render())
        paths.write_results(self._results(paths.predictor, page))
