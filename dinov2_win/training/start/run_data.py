"""What a run is asked for, which images it trains on and is scored on, and what it keeps of them.

This module does not import torch.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dinov2_win.config import Config
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.fingerprint import Fingerprint
from dinov2_win.data.datasets.masked import ImagesWithMasks, MaskedDataset
from dinov2_win.data.datasets.specs import is_bundled, is_same_dataset, locate
from dinov2_win.data.manifest import csv_file
from dinov2_win.data.manifest.account import Account, account_of
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.manifest import Manifest, Role
from dinov2_win.data.manifest.masked_images import MaskedImages
from dinov2_win.data.manifest.memory import Choice, RunMemory, keys_of
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.data.manifest.splitting import selection_of
from dinov2_win.storage.run_folder import MANIFESTS
from dinov2_win.system import files, logs, outputs


class Ending(enum.IntEnum):
    """How a start of a run has ended."""

    COMPLETE = enum.auto()
    PAUSED = enum.auto()  # at the step that was asked for
    INTERRUPTED = enum.auto()


@dataclass(frozen=True)
class RunRequest:
    """A run as the user asked for it, which the `train` command hands to its ranks."""

    config: Config
    cli_keys: frozenset[str] = frozenset()  # the keys that were set on the command line
    given: frozenset[str] = frozenset()  # those, and the config file's; others may come from `--init`
    preset: str = ""  # the name of the shipped preset, if `--config` named one
    stop_at: int | None = None
    eval_only: bool = False
    accept_changed_data: bool = False
    inherits_config: bool = False  # from the main rank, since only its machine has the run that is being extended
    open_data: "Callable[[], RunData] | None" = None  # if the caller has chosen the images, in place of the config


@dataclass(frozen=True)
class RunData:
    """A run's manifest, and the images in its parts."""

    manifest: Manifest
    trained_rows: np.ndarray  # of the manifest, in the order of `train`
    train: Dataset
    val: Dataset | None = None
    val_bank: Dataset | None = None  # the training split of `--val-data`, if that has splits of its own
    masked: tuple[MaskedDataset, ...] = ()  # with `--val-masks`: the images of the patch k-NN's bank, and its queries

    @classmethod
    def open(
        cls,
        config: Config,
        holds_out: bool = False,
        given: frozenset[str] | None = None,
        seen: np.ndarray | None = None,
        recall: Callable[[Manifest], Choice | None] = lambda _: None,
    ) -> "RunData":
        """Follow the data's own splits. A run that `holds_out` validation images makes them, if there are none.

        That is decided when a run begins, since a later `--val-data` must not change what it trains on. The other
        arguments are as in `DataRequest`.
        """
        settings = config.data
        channels = config.student.in_chans
        request = data_request(config, holds_out)
        choices = []

        def recall_once(manifest: Manifest) -> Choice | None:
            choices.append(recall(manifest))
            return choices[0]

        manifest = read_manifest(dataclasses.replace(request, given=given, seen=seen, recall=recall_once))
        trained_rows = _in_order_of(choices[0], manifest, np.flatnonzero(manifest.is_learned))
        data = cls(manifest, trained_rows, manifest.images(trained_rows, settings, channels, "training"))
        voters = manifest.is_in(Split.TRAIN, Role.VAL)
        if request.by_masks:
            masked = MaskedImages(manifest, settings, channels)
            bank = masked.part(voters if request.val_data else manifest.is_learned, "training")
            queries = masked.part(manifest.is_scored, manifest.scored_part)
            return dataclasses.replace(data, val=queries.images, val_bank=bank.images, masked=(bank, queries))

        images = functools.partial(manifest.images, settings=settings, channels=channels, is_scored=True)
        scored_classes = set(manifest.labels[manifest.is_scored]) - {""}
        is_settled = all(own.column != "label" or (request.val_data and not own.role) for own in manifest.questions)
        is_settled |= choices[0] is not None  # A resumed run goes on with the labels that it has been scored by.
        if not manifest.is_scored.any() or not is_settled or (len(scored_classes) < 2 and not request.val_data):
            return data
        val = images(np.flatnonzero(manifest.is_scored), part=manifest.scored_part)
        val_bank = images(np.flatnonzero(voters), part="training") if voters.any() else None
        if val_bank is None and data.train.blank_tiles and set(val.classes) - set(data.train.classes):
            val_bank = images(trained_rows, part="training")  # A class of blank tiles is not trained on, but votes.
        return dataclasses.replace(data, val=val, val_bank=val_bank)

    @classmethod
    def for_fine_tuning(cls, request: DataRequest) -> "RunData":
        """Return the labeled training images of `fit`, but for the few by which it chooses a model."""
        with logs.silenced():  # `fit` has said all of that.
            whole = read_manifest(request)
            manifest = selection_of(whole)
            rows = np.flatnonzero(manifest.is_learned)
            if not request.by_masks:
                return cls(manifest, rows, manifest.images(rows, request.settings, request.channels, "training", True))
            masked = MaskedImages(whole, request.settings, request.channels)
            legend = masked.legend(masked.part(which, "own") for which in (whole.is_learned, whole.is_scored))
            return cls(manifest, rows, ImagesWithMasks(masked.part(manifest.is_learned, "training"), legend))

    def account(self, channels: int) -> Account:
        """Return lines on the files, and on what each part holds."""
        datasets = {"Training data": self.train, "Validation data": self.val}
        return account_of(self.manifest, {role: dataset for role, dataset in datasets.items() if dataset}, channels)


def data_request(config: Config, holds_out: bool) -> DataRequest:
    """Return what a run asks of its data."""
    masks = config.evaluation.masks_path
    request = DataRequest(config.train.dataset_path, config.data, Purpose.RUN, config.student.in_chans)
    request = dataclasses.replace(request, holds_out=holds_out, by_masks=bool(masks))
    if holds_out and validates_on_its_data(config):
        return dataclasses.replace(request, masks=masks)
    return dataclasses.replace(request, val_data=config.evaluation.dataset_path, val_masks=masks)


def validates_on_its_data(config: Config) -> bool:
    """Return whether `--val-data` names the same dataset as `--data`."""
    val_text = config.evaluation.dataset_path
    return bool(val_text) and is_same_dataset(config.train.dataset_path, val_text)


def _in_order_of(choice: Choice | None, manifest: Manifest, rows: np.ndarray) -> np.ndarray:
    """A resumed run draws its files by their positions, so it keeps their order, however they are listed now."""
    if choice is None or len(choice.trained) != len(rows):
        return rows
    by_name = {manifest.files.name(row): row for row in rows.tolist()}
    return np.array([by_name[name] for name in choice.trained]) if by_name.keys() == set(choice.trained) else rows


def write_memory(folder: Path, run_id: str, data: RunData, seen_before: np.ndarray) -> None:
    """Remember the run's choice of files, and all files that its weights will have seen."""
    with files.best_effort("keep the names of the images"):
        seen = np.union1d(seen_before, keys_of(data.manifest.files, data.trained_rows))
        RunMemory(run_id, Choice.of(data.manifest, data.trained_rows), seen).write(folder)


def write_manifest(folder: Path, data: RunData, *sources: str) -> None:
    """Write manifest.csv, or another file beside it if that one is the user's, or is among the run's `sources`."""
    if any(map(is_bundled, filter(None, sources))):
        return
    given = {path for text in filter(None, sources) for path in locate(text)}
    with files.best_effort("write the manifest"):
        for path in (folder / name for name in MANIFESTS):
            if path not in given and outputs.may_replace(path, csv_file.MANIFEST.recognizes):
                csv_file.write_manifest(data.manifest, path)
                return


def describe_changes(saved: dict[str, Any], choice: Choice | None, data: RunData) -> list[str]:
    """Say how the training images differ from those of a run's `record` and `choice`. What is empty is not known."""
    earlier = Fingerprint(**saved["fingerprint"])
    now = data.train.fingerprint
    has_same_listing = earlier.listing == now.listing
    changes = _added_and_removed(choice, data) if choice and not has_same_listing else []
    if has_same_listing and earlier.labels not in ("", now.labels):
        changes.append("the images have other labels")
    if altered := now.altered_since(earlier):
        changes.append(f"of {len(now.contents)} images sampled, {_count(altered, 'altered')}")
    if earlier.listing and not has_same_listing and not changes:
        earlier_count = earlier.listing.partition(" ")[0]
        changes.append(f"there were {earlier_count} images and there are {len(data.train)}, with other names or sizes")
    return changes


def _added_and_removed(choice: Choice, data: RunData) -> list[str]:
    earlier = set(choice.trained)
    names = set(map(data.manifest.files.name, data.trained_rows.tolist()))
    differences = {"added": names - earlier, "removed": earlier - names}
    return [_count(found, verb) for verb, found in differences.items() if found]


def _count(names: Collection[str], verb: str) -> str:
    examples = ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")
    return f"{len(names)} {verb} ({examples})"
