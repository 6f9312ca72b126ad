"""Which images a run trains on, and which it is scored on."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dinov2_win.config import Config
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.masked import MaskedDataset
from dinov2_win.data.datasets.specs import is_same_dataset
from dinov2_win.data.manifest.account import Account, account_of
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.manifest import Manifest, Role
from dinov2_win.data.manifest.masked_images import MaskedImages
from dinov2_win.data.manifest.memory import Choice
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest, Purpose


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
        masks = config.evaluation.masks_path
        is_one_dataset = validates_on_its_data(config)
        request = DataRequest(
            config.train.dataset_path, settings, Purpose.RUN, channels, holds_out=holds_out, by_masks=bool(masks)
        )
        if is_one_dataset and holds_out:
            request = dataclasses.replace(request, masks=masks)
        else:
            request = dataclasses.replace(request, val_data=config.evaluation.dataset_path, val_masks=masks)
        choices = []

        def recall_once(manifest: Manifest) -> Choice | None:
            choices.append(recall(manifest))
            return choices[0]

        manifest = read_manifest(dataclasses.replace(request, given=given, seen=seen, recall=recall_once))
        trained_rows = _in_order_of(choices[0], manifest, np.flatnonzero(manifest.is_learned))
        data = cls(manifest, trained_rows, manifest.images(trained_rows, settings, channels, "training"))
        voters = manifest.is_in(Split.TRAIN, Role.VAL)
        if masks:
            masked = MaskedImages(manifest, settings, channels)
            bank = masked.part(voters if request.val_data else manifest.is_learned, "training")
            queries = masked.part(manifest.is_scored, manifest.scored_part)
            return dataclasses.replace(data, val=queries.images, val_bank=bank.images, masked=(bank, queries))

        images = functools.partial(manifest.images, settings=settings, channels=channels, is_scored=True)
        scored_classes = set(manifest.labels[manifest.is_scored]) - {""}
        is_settled = all(own.column != "label" or (request.val_data and not own.role) for own in manifest.questions)
        if not manifest.is_scored.any() or not is_settled or (len(scored_classes) < 2 and not request.val_data):
            return data
        val = images(np.flatnonzero(manifest.is_scored), part=manifest.scored_part)
        val_bank = images(np.flatnonzero(voters), part="training") if voters.any() else None
        if val_bank is None and data.train.blank_tiles and set(val.classes) - set(data.train.classes):
            val_bank = images(trained_rows, part="training")  # A class of blank tiles is not trained on, but votes.
        return dataclasses.replace(data, val=val, val_bank=val_bank)

    def account(self, channels: int) -> Account:
        """Return lines on the files, and on what each part holds."""
        datasets = {"Training data": self.train, "Validation data": self.val}
        return account_of(self.manifest, {role: dataset for role, dataset in datasets.items() if dataset}, channels)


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
