"""What a command asks of its data."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.manifest.manifest import Manifest
from dinov2_win.data.manifest.memory import Choice
from dinov2_win.data.manifest.targets import SEGMENT


class Purpose(enum.Enum):
    """What the images are wanted for."""

    EVERY_IMAGE = enum.auto()  # Splits and labels do not matter.
    RUN = enum.auto()  # Training, with a score if there is anything to take it on.
    SCORE = enum.auto()  # Fitting a probe, and scoring it.
    DESCRIPTION = enum.auto()  # Showing what a score would use, as far as there are labels or masks for one.
    INSPECTION = enum.auto()  # Looking at all images, with their labels and splits as they were given.


@dataclass(frozen=True)
class DataRequest:
    """The sources are texts as `specs.py` reads them. Masks may also be given by a pattern."""

    data: str
    settings: Data = field(default_factory=Data)
    purpose: Purpose = Purpose.EVERY_IMAGE
    channels: int = 3  # of the model, which tells a multi-band TIFF from a stack
    val_data: str = ""  # if that is another dataset
    selection_data: str = ""
    test_data: Sequence[str] = ()
    holds_out: bool = False  # whether to make a validation split, if `data` has none
    by_masks: bool = False  # whether scores are taken on masks, and not on labels
    masks: str = ""
    val_masks: str = ""
    given: frozenset[str] | None = None  # the settings that the user has given, if others may be inherited
    seen: np.ndarray | None = None  # the keys of the files that the models in question have trained on
    recall: Callable[[Manifest], Choice | None] | None = None  # gives a resumed run's choice, once the files are listed
    plain_names: bool = False  # whether sources that are single images go by their own names alone
    output: Path | None = None  # the file or folder that the command writes, which may lie among the images

    def for_task(self, task: str) -> "DataRequest":
        """Return the request for one of the `TASKS`. With `auto`, the labels or the masks settle which."""
        return dataclasses.replace(
            self, settings=dataclasses.replace(self.settings, task=task), by_masks=task == SEGMENT
        )
