"""Which images a run trains on, and which it is scored on."""

import dataclasses
import logging
from dataclasses import dataclass

from dinov2_win.config import Config
from dinov2_win.data.datasets import splits, summary
from dinov2_win.data.datasets.dataset import Dataset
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

    @classmethod
    def open(cls, config: Config, as_first_release: bool = False) -> "RunData":
        """Follow the data's own splits. If `--data` is also `--val-data` and has none, make them."""
        settings = config.data
        text = config.train.dataset_path
        val_text = config.evaluation.dataset_path
        files = open_files(text, settings, as_first_release)
        if val_text and is_same_dataset(text, val_text) and not as_first_release:
            return cls(*splits.split_in_two(files, settings.val_fraction))

        train = splits.training_part(files)
        if not val_text:
            val = splits.validation_part(files) if train is not files else None
            return cls(train, val if val and len(val.classes) > 1 else None)

        val_files = open_files(val_text, dataclasses.replace(settings, include=[]), as_first_release)
        val = splits.validation_part(val_files)
        val_bank = splits.training_part(val_files)
        return cls(train, val, val_bank) if val and val_bank is not val_files else cls(train, val or val_files)

    def cut(self, config: Config) -> "RunData":
        """Return the frames and the tiles of the files."""

        def images_in(files: Dataset) -> Dataset:
            return cut_into_pieces(files, config.data, config.student.in_chans)

        return RunData(
            images_in(self.train), self.val and images_in(self.val), self.val_bank and images_in(self.val_bank)
        )


def introduce(files: RunData, images: RunData, channels: int) -> None:
    """Log what the data holds."""
    for role, dataset in (("Training", images.train), ("Validation", images.val)):
        if dataset is not None:
            log.info("%s data: %s", role, "\n  ".join(summary.describe(dataset, channels)))
    summary.report_duplicates(files.train, files.val)
