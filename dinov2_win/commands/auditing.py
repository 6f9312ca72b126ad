"""What each rank does for `audit`."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from dinov2_win.commands.audit import AuditRequest
from dinov2_win.config.inheritance import TILES, Given
from dinov2_win.data.datasets.dataset import UNLABELED
from dinov2_win.data.listing import reasons
from dinov2_win.data.manifest.account import account_of, announce
from dinov2_win.data.manifest.csv_file import as_cell, write_table
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.manifest import NO_MASK, Manifest, numbered
from dinov2_win.data.manifest.reading import read_for_any_task
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.data.manifest.targets import MULTILABEL, REGRESS, SEGMENT
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation import curation, setup
from dinov2_win.evaluation.curation import Nearest
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.neighbors import Bank
from dinov2_win.inference.collection import Collection
from dinov2_win.reports.rankings import Entry, Ranking, ranking_page
from dinov2_win.storage import findings
from dinov2_win.system import files, logs
from dinov2_win.system.text import counted

log = logging.getLogger(__name__)

_SUSPECT_BELOW = 0.1  # of the vote


@setup.within_free_memory
def audit(dist_ctx: DistContext, request: AuditRequest, given: Given, folder: Path) -> list[str]:
    """Compute the features on all ranks, and have the first rank them. That one returns a sentence on each list."""
    with logs.collecting_warnings("data", "evaluation") as warnings:
        backbone = setup.load_for_eval(request.weights, given)
        config = setup.with_inherited(given, request.weights, backbone, TILES)
        channels = backbone.arch.in_chans
        asked = DataRequest(request.data, config.data, Purpose.INSPECTION, channels, request.val_data, output=folder)
        manifest = read_for_any_task(asked)
        rows = np.flatnonzero(
            manifest.is_used | (manifest.left_out == reasons.SHARES_GROUP)
        )  # as a written manifest has
        images = manifest.images(rows, config.data, channels)
        account = account_of(manifest, {"Images": images}, channels)
        announce(account)
        resources = setup.resources_for(dist_ctx, config, request.batch_size)
        extractor = FeatureExtractor(
            dist_ctx, setup.with_range_of(images, backbone, config.data), resources, config.data
        )
        collection = Collection(images, extractor.features(images))
    if not dist_ctx.is_main:
        return []

    log.info("Finding the neighbors of %s.", counted(len(collection), "image"))
    auditor = _Auditor(collection, manifest, dist_ctx.device)
    rankings = {
        findings.DUPLICATES: auditor.duplicates(),
        findings.SUSPECT_LABELS: auditor.suspect_labels(),
        findings.STRAYS: auditor.strays(),
        findings.LABEL_NEXT: auditor.label_next(request.suggestions),
    }
    verdict = [own.summary for own in rankings.values()]
    facts = {"Model": [f"{request.weights}, at {backbone.preprocessing.image_size} pixels"]} | account
    page = ranking_page(f"Audit of {Path(images.description).name}", verdict, facts, rankings.values(), extractor)
    page.warnings = warnings

    writers: dict[str, Callable[[Path], None]] = {
        name: functools.partial(write_table, columns=own.columns, rows=(entry.cells for entry in own.entries()))
        for name, own in rankings.items()
    }
    writers[findings.NEIGHBORS] = auditor.write_neighbors
    writers[findings.REPORT] = lambda path: files.write_atomically(path, page.render())
    findings.publish(folder, writers)
    log.info("%s\nTables: %s\nReport: %s", "\n".join(verdict), folder, folder / findings.REPORT)
    return verdict


class _Auditor:
    """Makes each ranking. The tiles and frames of one file are known to be alike, and do not count as neighbors."""

    def __init__(self, collection: Collection, manifest: Manifest, device: torch.device) -> None:
        self._images = collection
        self._task = manifest.task
        self._device = device
        row_of = {path: row for row, path in enumerate(manifest.files.plain_locations())}
        rows = [row_of[path] for path in collection.paths]
        self._splits = manifest.splits[rows]
        self._is_labeled = (
            manifest.masks[rows] != NO_MASK if manifest.task == SEGMENT else collection.labels != UNLABELED
        )
        paths, file_numbers = numbered(np.array(collection.paths, object))
        keys = file_numbers if len(paths) > 1 else np.arange(len(collection))
        self._bank = Bank(collection.features.values, torch.from_numpy(keys).long() + 1)
        self._nearest = Nearest.among(self._bank, device)

    def duplicates(self) -> Ranking:
        images = self._images
        pairs = curation.likeliest_copies(self._nearest, images.features.digests.numpy(), self._splits)

        def entry(place: int) -> Entry:
            row, other = pairs.rows[place].tolist()
            splits = [Split(self._splits[own]).name.lower() for own in (row, other)]
            cells = images.cells(row) | images.cells(other, "other")
            cells |= {
                "similarity": f"{pairs.similarities[place]:.4f}",
                "identical": bool(pairs.are_identical[place]),
                "crosses_split": bool(pairs.cross_splits[place]),
                "split": splits[0],
                "other_split": splits[1],
                "path": images.paths[row],
                "other_path": images.paths[other],
            }
            likeness = "Identical" if pairs.are_identical[place] else f"Similarity {pairs.similarities[place]:.3f}"
            return Entry(
                [row, other], cells, likeness + (f", across {' and '.join(splits)}" * bool(pairs.cross_splits[place]))
            )

        are_near = pairs.similarities >= curation.NEAR_COPY
        summary = (
            f"Near-duplicates: {counted(are_near.sum(), 'pair')} above a similarity of {curation.NEAR_COPY}, of which "
            f"{pairs.are_identical.sum():,} identical, and {(are_near & pairs.cross_splits).sum():,} across a split."
        )
        advice = "A copy across a split flatters every score. Only identical files are kept on one side by themselves."
        return Ranking("Near-duplicates", summary, advice, images, len(pairs.rows), entry, ["other"])

    def suspect_labels(self) -> Ranking:
        images = self._images
        labeled = np.flatnonzero(images.labels != UNLABELED)
        if len(images.images.classes) < 2 or self._task in (MULTILABEL, REGRESS) or not len(labeled):
            return Ranking.without_entries(
                "Suspect labels", "not checked, since that takes classes, and at least two", images
            )
        nearest = self._nearest
        if len(labeled) < len(images):
            nearest = Nearest.among(Bank(self._bank.values[labeled], self._bank.keys[labeled]), self._device)
        shares, winners = curation.vote_on_labels(nearest, images.labels[labeled])
        order = np.lexsort((-nearest.similarities[:, 0], shares))  # Of those without any vote, the surest come first.

        def entry(place: int) -> Entry:
            row, share, winner = labeled[order[place]], shares[order[place]], images.title(winners[order[place]])
            cells = {"suggested": as_cell(winner), "agreement": f"{share:.6g}", "path": images.paths[row]}
            return Entry([row], images.cells(row) | cells, f"{share:.0%} agree; most say {winner}")

        count = np.count_nonzero(shares < _SUSPECT_BELOW)
        summary = (
            f"Suspect labels: {count:,} of {len(labeled):,} get under {_SUSPECT_BELOW:.0%} of their neighbors' vote."
        )
        advice = "Their neighbors have other labels. Some are wrong, and others only hard or of a rare class."
        return Ranking("Suspect labels", summary, advice, images, len(order), entry)

    def strays(self) -> Ranking:
        images = self._images
        distances = curation.stray_scores(self._nearest)
        order = np.argsort(-distances, kind="stable")

        def entry(place: int) -> Entry:
            row = order[place]
            cells = {"distance": f"{distances[row]:.4f}", "path": images.paths[row]}
            return Entry([row], images.cells(row) | cells, f"Distance {distances[row]:.2f}")

        summary = (
            f"Strays: the oddest has a distance of {distances.max():.2f}, against a usual {np.median(distances):.2f}."
        )
        advice = "These are least like the rest: perhaps blank, spoiled or from elsewhere, or perhaps just rare."
        return Ranking("Strays", summary, advice, images, len(order), entry)

    def label_next(self, count: int) -> Ranking:
        images = self._images
        learned = np.flatnonzero(self._splits <= Split.TRAIN)
        chosen = learned[curation.worth_labeling(self._bank.values[learned], self._is_labeled[learned], count)]
        if not len(chosen):
            reason = "none, since every training image has a label" if count else "none were asked for"
            return Ranking.without_entries("To label next", reason, images)

        def entry(place: int) -> Entry:
            return Entry([chosen[place]], images.cells(chosen[place]) | {"path": images.paths[chosen[place]]}, "")

        advice = "Each is typical of a kind of image that has few labels. Work down the list, and stop anywhere."
        return Ranking(
            "To label next", f"To label next: {counted(len(chosen), 'image')}.", advice, images, len(chosen), entry
        )

    def write_neighbors(self, path: Path) -> None:
        """Keep each image's neighbors, so that the page can show them at once."""
        paths = np.frombuffer("\0".join(self._images.paths).encode(errors="surrogatepass"), np.uint8)
        arrays = {
            "paths": paths,
            "rows": self._nearest.rows.astype(np.int32),
            "similarities": self._nearest.similarities,
        }
        files.write_atomically(path, lambda file: np.savez(file, **arrays))  # type: ignore[arg-type]
