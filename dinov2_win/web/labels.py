"""The labels that the user gives on the page. They lie over the manifest, in a table of our own."""

import csv
import functools
import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dinov2_win.data.datasets.dataset import as_prefix
from dinov2_win.data.listing import reasons
from dinov2_win.data.manifest.csv_file import COLUMNS, as_cell, from_cell, path_as_cell, write_rows
from dinov2_win.data.manifest.tables.rows import has_image_extension, read_rows
from dinov2_win.errors import UserError
from dinov2_win.system import files

_LEFT_OUT = "left out on the page"
_KEYS_FILE = ".keys.json"
_KEYS = "1234567890"
_LONGEST_LABEL = 200
_BY_THE_SPLIT = (reasons.OTHER_SPLIT, reasons.SHARES_GROUP, reasons.NOT_KNOWN_AS_GOOD)


class Row(NamedTuple):
    """The cells of one file in a manifest."""

    file: str
    label: str = ""
    mask: str = ""
    group: str = ""
    split: str = ""
    left_out: str = ""

    @property
    def title(self) -> str:
        """Its label as it is shown."""
        return from_cell(self.label)


class Labels:
    """The `manifest` that `describe` has written, as the table in `folder` amends it."""

    def __init__(self, manifest: Path, facts: Mapping[str, Any], folder: Path) -> None:
        self.path = folder / _table_name(facts["label_columns"])
        self.task: str = facts["task"]  # as the user chose it, or as the data settled it before any edits
        self.question: str = facts["doubt"] if facts["has_two_tasks"] and not self.task else ""
        self._described = _read_manifest(manifest, manifest.stat().st_mtime_ns, facts["is_split_by_us"])
        self.edits = dict(read_edits(self.path)) if self.path.exists() else {}

    @functools.cached_property
    def rows(self) -> dict[str, Row]:
        """Each file's row, by its path."""
        rows = dict(self._described.rows)
        for path in self.edits.keys() & rows.keys():
            edit = self.edits[path]
            rows[path] = rows[path]._replace(label=edit.label, left_out=edit.left_out or rows[path].left_out)
        return rows

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """The number of images with each label, the commonest first. Those without any count under the empty one."""
        counts = Counter(row.label for row in self.rows.values() if not row.left_out)
        return {from_cell(label): count for label, count in counts.most_common()}

    @property
    def edited(self) -> list[str]:
        """The images of the data that have an edit."""
        return [path for path in self.edits if path in self._described.rows]

    @property
    def other_tables(self) -> list[Path]:
        """Those with the edits of other columns of labels."""
        return [path for path in tables_in(self.path.parent) if path != self.path]

    @property
    def classes(self) -> list[str]:
        """The data's own labels, and then the user's."""
        labels = dict.fromkeys([*self._described.labels, *(row.label for row in self.edits.values())])
        return [from_cell(label) for label in labels if label]

    @property
    def keys(self) -> dict[str, str]:
        """The key of each class that has one, which is a digit. It stays for as long as the class does."""
        path = self.path.with_name(_KEYS_FILE)
        earlier = json.loads(path.read_bytes()) if path.exists() else {}
        classes = self.classes
        keys = {label: earlier[label] for label in classes if label in earlier}
        keys |= {digit: digit for digit in _KEYS if digit in classes and digit not in (*keys, *keys.values())}
        free_keys = [key for key in _KEYS if key not in keys.values()]
        keys |= dict(zip([label for label in classes if label not in keys], free_keys, strict=False))
        return dict(sorted(keys.items(), key=lambda item: item[1]))

    def give(self, paths: Iterable[str], label: str) -> None:
        """Label these images, which also takes them in again if they were left out here."""
        label = " ".join(label.split())
        if len(label) > _LONGEST_LABEL:
            raise UserError(f"A label may have up to {_LONGEST_LABEL} characters.")
        self._save(
            self.edits | {row.file: row._replace(label=as_cell(label), left_out="") for row in self._known(paths)}
        )

    def leave_out(self, paths: Iterable[str]) -> None:
        """Keep these images from all later jobs."""
        self._save(self.edits | {row.file: row._replace(left_out=_LEFT_OUT) for row in self._known(paths)})

    def undo(self, paths: Collection[str]) -> None:
        """Let these images be as the data has them."""
        self._save({path: row for path, row in self.edits.items() if path not in paths})

    def snapshot(self, image_folder: Path, holds_out: bool = False) -> Path:
        """Return a table of all images that never changes, so that a job can be resumed whatever happens later.

        Its paths start at the `image_folder`, which may therefore move. A job makes its own split of the labels as
        they are now, unless this `holds_out` what `describe` did.
        """
        held_out = self._described.held_out if holds_out else frozenset()
        prefix = as_prefix(image_folder)

        def relative(cell: str) -> str:
            return path_as_cell(cell.removeprefix(prefix)) if cell.startswith(prefix) else cell

        rows = [
            (relative(file), label, relative(mask), relative(group), "val" if file in held_out else split, left_out)
            for file, label, mask, group, split, left_out in self.rows.values()
        ]
        digest = hashlib.sha256("\n".join(map("\t".join, rows)).encode(errors="replace")).hexdigest()
        path = files.writable_folder(self.path.with_name("tables")) / f"all-images-{digest[:8]}.csv"
        if not path.exists():
            write_rows(path, [COLUMNS, *rows])
        return path

    def _known(self, paths: Iterable[str]) -> list[Row]:
        try:
            return [self.rows[path] for path in paths]
        except KeyError as error:
            raise UserError(f"{error.args[0]} is not among this dataset's images. Run the audit again.") from None

    def _save(self, edits: Mapping[str, Row]) -> None:
        files.write_atomically(self.path.with_name(_KEYS_FILE), json.dumps(self.keys))
        write_edits(self.path, edits.values())


def tables_in(folder: Path) -> list[Path]:
    """Return the tables of one dataset's edits."""
    return sorted(folder.glob("labels*.csv"))


def read_edits(path: Path) -> Mapping[str, Row]:
    """Return the rows of one of those, by their files. The user may have saved it from a spreadsheet."""
    return _parse_edits(path, path.read_bytes())


def write_edits(path: Path, rows: Iterable[Row]) -> None:
    """Undo `read_edits`."""
    write_rows(path, [COLUMNS, *rows])


def _table_name(columns: list[str]) -> str:
    """Each column of the user's table means something else, so it has edits of its own."""
    return "-".join(["labels", *re.findall(r"[^\W_]+", " ".join(columns))])[:80] + ".csv"


class _Described(NamedTuple):
    rows: dict[str, Row]  # without what follows from a split, which edits may change
    held_out: frozenset[str]  # the files that `describe` has chosen for a score
    labels: list[str]


@functools.lru_cache(maxsize=2)
def _read_manifest(path: Path, _time_of_change: int, is_split_by_us: bool) -> _Described:
    rows = {}
    held_out = []
    with path.open(encoding="utf-8-sig", newline="") as table:
        for file, label, mask, group, split, left_out in itertools.islice(csv.reader(table), 1, None):
            is_our_choice = is_split_by_us and split != "test" and left_out != reasons.OTHER_SPLIT
            if is_our_choice and split == "val":
                held_out.append(file)
            rows[file] = Row(
                file, label, mask, group, "" if is_our_choice else split, "" if left_out in _BY_THE_SPLIT else left_out
            )
    return _Described(rows, frozenset(held_out), sorted({row.label for row in rows.values()}))


@functools.lru_cache(maxsize=2)
def _parse_edits(path: Path, content: bytes) -> dict[str, Row]:
    header, *rows = [row.cells for row in read_rows(content, path.name, has_image_extension)] or [[]]
    if header != list(COLUMNS) or any(len(cells) > len(COLUMNS) for cells in rows):
        raise UserError(f"{path} must have exactly these columns: {', '.join(COLUMNS)}. Restore them.")
    return {cells[0]: Row(*cells) for cells in rows}
