"""What each rank does for `compare`."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
import torch

from dinov2_win.commands.compare import CompareRequest, Contender
from dinov2_win.config.inheritance import Given
from dinov2_win.data.datasets.specs import is_same_dataset
from dinov2_win.data.manifest.account import Account, account_of, announce
from dinov2_win.data.manifest.reading import read_for_scoring, read_manifest
from dinov2_win.data.manifest.request import DataRequest
from dinov2_win.data.manifest.targets import CLASSIFY, SEGMENT
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation import setup
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.fitting.probes import RECIPES
from dinov2_win.evaluation.probes.base import Probe
from dinov2_win.evaluation.probes.knn import KnnProbe
from dinov2_win.evaluation.probes.segmentation import SegmentationProbe
from dinov2_win.evaluation.scored_data import ScoredData, ScoredSets
from dinov2_win.methods import method_class
from dinov2_win.models.families import family_named
from dinov2_win.reports.comparison import Comparison, Standing
from dinov2_win.storage import findings, lineage
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.storage.run_status import RunStatus
from dinov2_win.system import files, logs
from dinov2_win.training.start.run_data import RunRequest

log = logging.getLogger(__name__)

# These are what runs are scored by as they train. Other tasks have the head of `fit`.
_QUICK_PROBES: dict[str, Probe] = {CLASSIFY: KnnProbe(ks=()), SEGMENT: SegmentationProbe(quick=True)}


def check_recipes(_dist_ctx: DistContext, recipes: dict[str, RunRequest]) -> None:
    """Refuse a recipe that does not suit its weights."""
    for name, request in recipes.items():
        try:
            with logs.silenced():
                method_class(request.config).start(request.config, request.cli_keys)
        except UserError as error:
            raise UserError(f"The recipe {name}: {error}") from None


@setup.within_free_memory
def compare(
    dist_ctx: DistContext, request: CompareRequest, given: Given, runs: list[Contender], data: DataRequest, folder: Path
) -> None:
    """Score each run and the model that it started from, all on the same images, and have the first rank report."""
    with logs.collecting_warnings("data", "evaluation", "storage", "commands.comparing") as warnings:
        standings = [
            Standing(run.name, recipe=run.recipe, remark=run.failure and f"failed: {run.failure}") for run in runs
        ]
        for standing, run in zip(standings, runs, strict=True):
            standing.status = None if run.failure else RunStatus.of(run.folder)
        scorer = _Scorer(dist_ctx, request, given, folder)
        scorer.open(data, standings)
        for standing in standings:
            scorer.score_run(standing)
    if dist_ctx.is_main:
        comparison = Comparison(standings, list(scorer.starts.values()), scorer.measure, scorer.overlap)
        page = comparison.page(scorer.account)
        page.warnings = warnings
        writers = {
            findings.SCORES: comparison.write,
            findings.REPORT: lambda path: files.write_atomically(path, page.render()),
        }
        findings.publish(folder, writers)
        log.info("%s\nReport: %s", comparison.as_text(), folder / findings.REPORT)


class _Scorer:
    """Holds one model at a time, since there may be many."""

    def __init__(self, dist_ctx: DistContext, request: CompareRequest, given: Given, folder: Path) -> None:
        self.starts: dict[object, Standing] = {}
        self.account: Account = {}
        self.measure = ""  # what scores the models, if the images have labels
        self.overlap = ""  # a warning, if a model has trained on those
        self._dist_ctx = dist_ctx
        self._given = given
        self._folder = folder
        self._resources = setup.resources_for(dist_ctx, given.config, request.batch_size)

    def open(self, data: DataRequest, standings: list[Standing]) -> None:
        """Read the images. Those that any of the models has trained on are not held out."""
        seen = lineage.seen_by({})
        channels = set()
        for standing in (own for own in standings if own.status):
            try:
                backbone = setup.load_for_eval(standing.weights, self._given)
            except UserError as error:
                standing.remark = f"has no weights: {files.plain(error)}"
                continue
            channels.add(backbone.arch.in_chans)
            seen = np.union1d(seen, lineage.seen_by({standing.weights: backbone}))

        val_data = "" if data.val_data and is_same_dataset(data.data, data.val_data) else data.val_data
        data = dataclasses.replace(data, val_data=val_data, holds_out=not val_data, channels=max(channels, default=3))
        manifest = read_for_scoring(data)
        if not manifest.task and val_data:  # The runs have trained on unlabeled images.
            data = dataclasses.replace(data, data=val_data, val_data="", holds_out=True)
            manifest = read_for_scoring(data)
        task = manifest.task
        if not task:
            cause = files.plain(manifest.task_doubt or "The images have no labels. Give labeled ones as --data.")
            log.warning("The runs cannot be scored. %s", cause)
            return

        data = dataclasses.replace(data.for_task(task), seen=self._dist_ctx.broadcast_object(seen))
        manifest = read_manifest(data)
        self._settings = data.settings
        self._probe = _QUICK_PROBES.get(task) or RECIPES[task].probe()
        self._task = RECIPES[task].task.open(manifest, ScoredSets(ScoredData("")), data.settings, data.channels)
        parts = {"Training data": self._task.train.images, "Validation data": self._task.val.images}
        self.account = account_of(manifest, parts, data.channels)
        self.measure = {CLASSIFY: "k-NN", SEGMENT: "patch k-NN"}.get(task, self._probe.title.lower())
        self.overlap = manifest.overlap
        announce(self.account)

    def score_run(self, standing: Standing) -> None:
        """Give a run its outcome, and its start, which is scored as the run is."""
        if standing.status is None:
            return
        config = standing.status.config
        source = standing.status.located(config.student.pretrained_weights)
        name = Path(source).name if Path(source).exists() else source
        title = f"start: {name or f'random weights of seed {config.train.seed}'}"
        if standing.remark or not self.measure:
            standing.start = self.starts.setdefault(source, Standing(title))
            return
        backbone = setup.load_model(standing.weights, self._given, self._probe)
        self._score(standing, backbone)

        key = (source or (backbone.arch, config.train.seed), repr(backbone.preprocessing))
        if key not in self.starts:
            self.starts[key] = Standing(title)
            try:
                self._score_start(self.starts[key], source, backbone, config.train.seed)
            except UserError as error:
                self.starts[key].remark = f"cannot be scored: {files.plain(error)}"
        standing.start = self.starts[key]

    def _score_start(self, standing: Standing, source: str, backbone: BackboneWeights, seed: int) -> None:
        if not source:
            torch.manual_seed(seed)
            tensors = family_named(backbone.arch.family).build(backbone.arch).state_dict()
            self._score(standing, dataclasses.replace(backbone, tensors=tensors))
            return
        start = setup.with_pixels_of(backbone, setup.load_baseline(source, self._given, self._probe))
        self._score(standing, setup.at_size_of(backbone, start))
        # A run at a small size may gain only by getting used to that size.
        if start.preprocessing.image_size != standing.image_size and (source, "own") not in self.starts:
            self.starts[source, "own"] = Standing(standing.name, remark="at its own size")
            self._score(self.starts[source, "own"], start)

    def _score(self, standing: Standing, backbone: BackboneWeights) -> None:
        standing.image_size = backbone.preprocessing.image_size
        log.info("Scoring %s at %d pixels.", standing.name, standing.image_size)
        backbone = setup.with_range_of(self._task.train.images, backbone, self._settings)
        extractor = FeatureExtractor(self._dist_ctx, backbone, self._resources, self._settings)
        try:
            outcome = self._task.run(self._probe, extractor, self._folder).outcome
        except UserError as error:  # Its weights may have diverged.
            standing.remark = f"cannot be scored: {files.plain(error)}"
            return
        standing.outcome = outcome if outcome.has_score else None
