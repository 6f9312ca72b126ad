"""The manifest: a table with a row for each file, which says all that a command may assume of it."""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import UNLABELED, Concatenation, Dataset
from dinov2_win.data.datasets.pieces import cut_into_pieces
from dinov2_win.data.images.image_ref import ImageRef
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.origin import Origin
from dinov2_win.errors import UserError

# In the column of masks, which otherwise holds rows.
NO_MASK = -1
EMPTY_MASK = -2  # The image shows no defect, so all of it is background.

NONE = "none"  # what a user sets to have a column ignored
FOLDERS = "folders"  # and to have labels taken from the folders


class Role(enum.IntEnum):
    """The flag by which a source was given. Further test sets count on from `TEST`."""

    DATA = 0
    VAL = 1
    SELECTION = 2  # on which a probe's settings are chosen
    TEST = 3


class Other(NamedTuple):
    """A file that is not among the images."""

    name: str
    location: str
    reason: str


class Question(NamedTuple):
    """The evidence on a column allows two readings. A command that needs the column stops with `text`."""

    column: str
    text: str
    role: int = Role.DATA


@dataclass
class Manifest:
    """The columns have an entry for each of `files`, which are the images and their masks. Empty text means none."""

    files: Dataset
    labels: np.ndarray  # text
    masks: np.ndarray  # the row of each image's mask
    groups: np.ndarray  # the first row of each image's group
    splits: np.ndarray  # `Split`
    left_out: np.ndarray  # text: the reason
    frames: np.ndarray  # how many images each file holds
    roles: np.ndarray  # `Role`
    sources: np.ndarray  # a number for each folder, table or set of archives
    others: list[Other] = field(default_factory=list)
    annotations: dict[str, ImageRef] = field(default_factory=dict)  # those that may hold shapes, by their locations
    # Rows with the same text in one of these belong to one group. The key says where the texts are from.
    group_keys: dict[str, np.ndarray] = field(default_factory=dict)
    origins: dict[str, list[Origin]] = field(default_factory=dict)  # where each column has come from
    questions: list[Question] = field(default_factory=list)
    class_titles: dict[str, str] = field(default_factory=dict)
    scored_split: Split = Split.VAL
    is_split_by_us: bool = False  # and not by the data's owner
    task: str = ""  # one of `targets.TASKS`, if the command has asked which
    task_doubt: UserError | None = None  # why there is none, if the labels would not settle it
    good_label: str = ""  # where the task is to find anomalies
    overlap: str = ""  # a warning, if a model has trained on images that it is to be scored on

    @classmethod
    def of(cls, files: Dataset, others: Iterable[Other] = ()) -> "Manifest":
        """Return a manifest that knows nothing of `files` yet."""
        count = len(files)
        return cls(
            files,
            labels=no_texts(count),
            masks=np.full(count, NO_MASK),
            groups=np.arange(count),
            splits=np.zeros(count, np.int8),
            left_out=no_texts(count),
            frames=np.ones(count, int),
            roles=np.zeros(count, np.int16),
            sources=np.zeros(count, np.int32),
            others=list(others),
        )

    @classmethod
    def join(cls, parts: Sequence["Manifest"], prefixes: Sequence[str] | None = None) -> "Manifest":
        """Put the rows of `parts` one after the other. Each one's names may get a prefix."""
        if len(parts) == 1:
            return parts[0]
        prefixes = prefixes or [""] * len(parts)
        whole = cls.of(Concatenation([part.files for part in parts], prefixes))
        start = 0
        for part, prefix in zip(parts, prefixes, strict=True):
            rows = slice(start, start + len(part.files))
            for column in ("labels", "splits", "left_out", "frames", "roles"):
                getattr(whole, column)[rows] = getattr(part, column)
            whole.sources[rows] = part.sources + start
            whole.masks[rows] = np.where(part.masks >= 0, part.masks + start, part.masks)
            for origin, keys in part.group_keys.items():
                whole.group_keys.setdefault(origin, no_texts(len(whole.files)))[rows] = keys
            for column, origins in part.origins.items():
                whole.note(column, *origins)
            whole.others += [other._replace(name=prefix + other.name) for other in part.others]
            whole.annotations |= part.annotations
            whole.questions += part.questions
            whole.class_titles |= part.class_titles
            start = rows.stop
        return whole

    @property
    def is_used(self) -> np.ndarray:
        """Whether each file is an image that nothing has left out."""
        return self.left_out == ""

    @property
    def is_learned(self) -> np.ndarray:
        """Whether each file is one to learn from."""
        return self.is_in(Split.TRAIN, Role.DATA)

    @property
    def is_scored(self) -> np.ndarray:
        """Whether each file is one of those that the main score is taken on."""
        return self.is_in(self.scored_split, Role.DATA, Role.VAL)

    @property
    def scored_part(self) -> str:
        """The word for the split that those files are in."""
        return "test" if self.scored_split is Split.TEST else "validation"

    def is_in(self, split: Split, *roles: int) -> np.ndarray:
        """Return whether each file is used, lies in `split`, and was given in one of `roles`."""
        return self.is_used & (self.splits == split) & np.isin(self.roles, roles)

    def in_group_with(self, members: np.ndarray) -> np.ndarray:
        """Return whether each file shares its group with any for which `members` is true."""
        return np.isin(self.groups, self.groups[members])

    def leave_out(self, which: np.ndarray, reason: str) -> None:
        """Give `reason` to the files that a mask or a list of rows selects, unless they have one."""
        self.left_out[which] = np.where(self.left_out[which] == "", np.array(reason, object), self.left_out[which])

    def note(self, column: str, *origins: Origin) -> None:
        """Record where a column's values come from."""
        self.origins[column] = list(dict.fromkeys([*self.origins.get(column, []), *origins]))

    def require(self, column: str, *roles: int) -> None:
        """Stop if there is an open question on a column, for the sources of `roles` or else for any."""
        for question in self.questions:
            if question.column == column and (not roles or question.role in roles):
                raise UserError(question.text)

    def whole_files(self, rows: np.ndarray, part: str = "") -> Dataset:
        """Return these `rows` with their classes and groups. If they are not all of a source, they are its `part`."""
        dataset = self.files.take(rows)
        if part and len(rows) < np.count_nonzero(self.is_used & (self.roles == self.roles[rows[0]])):
            dataset.description = f"the {part} split of {dataset.description}"
        dataset.class_names, dataset.class_ids = numbered(self.labels[rows])
        dataset.class_titles = self.class_titles
        dataset.groups = self.groups[rows].astype(np.int32)
        return dataset

    def images(
        self, rows: np.ndarray, settings: Data, channels: int, part: str = "", is_scored: bool = False
    ) -> Dataset:
        """Return the frames and tiles of these `rows`. If they are for a score, no file is lost for being blank."""
        return cut_into_pieces(self.whole_files(rows, part), self.frames[rows], settings, channels, is_scored)

    def given_as(self, role: int) -> "Manifest":
        """Return this as the sources of `role`."""
        questions = [question._replace(role=role) for question in self.questions]
        return dataclasses.replace(self, roles=np.full_like(self.roles, role), questions=questions)


def no_texts(count: int) -> np.ndarray:
    """Return a column of empty texts."""
    return np.full(count, "", object)


def numbered(texts: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the distinct texts that are not empty, sorted, and each entry's position among them or else -1."""
    distinct = sorted(set(texts) - {""})
    positions = {text: position for position, text in enumerate(distinct)} | {"": UNLABELED}
    return distinct, np.fromiter(map(positions.__getitem__, texts), np.int32, len(texts))
