"""Which images a run trains on, and which it is scored on."""

import dataclasses
import logging
from dataclasses import dataclass

from dinov2_win.config import Config
from dinov2_win.data.datasets import splits, summary
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.masked import MaskedDataset, open_masked
from dinov2_win.data.datasets.opening import open_files
from dinov2_win.data.datasets.pieces import cut_into_pieces
from dinov2_win.data.datasets.specs import is_same_dataset

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunData:
    """A run's datasets: as whole files, or once they are `cut`, as the images in them."""

    train: Dataset
    val: Dataset | None = None
    val_bank: Dataset | None = None  # the training split of `--val-data`, if that has splits of its own
    masked: tuple[MaskedDataset, ...] = ()  # with `--val-masks`: the images of the patch k-NN's bank, and its queries

    @classmethod
    def open(cls, config: Config, holds_out: bool = False, as_first_release: bool = False) -> "RunData":
        """Follow the data's own splits. A run that `holds_out` validation images makes them, if there are none.

        That is decided when a run begins, since a later `--val-data` must not change what it trains on.
        """
        settings = config.data
        text = config.train.dataset_path
        val_text = config.evaluation.dataset_path
        files = open_files(text, settings, as_first_release)
        train = splits.training_part(files)
        is_one_dataset = validates_on_its_data(config) and not as_first_release
        val_settings = settings if is_one_dataset else dataclasses.replace(settings, include=[])

        if config.evaluation.masks_path:
            masked = open_masked(val_text, config.evaluation.masks_path, val_settings)
            bank, queries = splits.split_in_two(masked.images, settings.val_fraction if is_one_dataset else 0.5, False)
            if is_one_dataset:
                train = splits.without(train, queries)
            return cls(train, queries, bank, (masked.with_images(bank), masked.with_images(queries)))
        if holds_out:
            train, held_out = splits.split_in_two(files, settings.val_fraction)
            if is_one_dataset or not val_text:
                return cls(train, held_out)
        if not val_text:
            val = splits.validation_part(files) if train is not files else None
            return cls(train, val if val and len(val.classes) > 1 else None)

        val_files = open_files(val_text, val_settings, as_first_release)
        val = splits.validation_part(val_files)
        val_bank = splits.training_part(val_files)
        return cls(train, val, val_bank) if val and val_bank is not val_files else cls(train, val or val_files)

    def cut(self, config: Config) -> "RunData":
        """Return the frames and the tiles of the files."""

        def images_in(files: Dataset) -> Dataset:
            return cut_into_pieces(files, config.data, config.student.in_chans)

        val = self.val and images_in(self.val)
        val_bank = self.val_bank and images_in(self.val_bank)
        masked = tuple(part.with_images(images) for part, images in zip(self.masked, (val_bank, val)) if images)
        return RunData(images_in(self.train), val, val_bank, masked)

    def describe(self, channels: int) -> dict[str, list[str]]:
        """Return lines on what each dataset holds, by its role."""
        datasets = {"Training data": self.train, "Validation data": self.val}
        return {role: summary.describe(dataset, channels) for role, dataset in datasets.items() if dataset}


def validates_on_its_data(config: Config) -> bool:
    """Return whether `--val-data` names the same dataset as `--data`."""
    val_text = config.evaluation.dataset_path
    return bool(val_text) and is_same_dataset(config.train.dataset_path, val_text)
