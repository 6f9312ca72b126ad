"""The labels that the user gives on the page. They lie over the manifest, in a table of our own."""

import csv
import functools
import hashlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dinov2_win.data.manifest.csv_file import COLUMNS, as_cell, from_cell, write_rows
from dinov2_win.data.manifest.tables.rows import has_image_extension, read_rows
from dinov2_win.errors import UserError
from dinov2_win.system import files

LABELS_FILE = "labels.csv"
LEFT_OUT = "left out on the page"

_LONGEST_LABEL = 200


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

    def __init__(self, manifest: Path, is_split_by_us: bool, folder: Path) -> None:
        self.path = folder / LABELS_FILE
        self._described = _read_manifest(manifest, manifest.stat().st_mtime_ns)
        self._is_split_by_us = is_split_by_us
        self.edits = _read_edits(self.path) if self.path.exists() else {}

    @functools.cached_property
    def rows(self) -> dict[str, Row]:
        """Each file's row, by its path."""
        rows = dict(self._described)
        for path in self.edits.keys() & rows.keys():
            edit = self.edits[path]
            rows[path] = rows[path]._replace(label=edit.label, left_out=edit.left_out)
        return rows

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """The number of images with each label, the commonest first. Those without any count under the empty one."""
        counts = Counter(row.label for row in self.rows.values() if not row.left_out)
        return {from_cell(label): count for label, count in counts.most_common()}

    def give(self, paths: Iterable[str], label: str) -> None:
        """Label these images, which also takes them in again if they were left out here."""
        label = " ".join(label.split())
        if len(label) > _LONGEST_LABEL:
            raise UserError(f"A label may have up to {_LONGEST_LABEL} characters.")
        rows = self._known(paths)
        self._save(row._replace(label=as_cell(label), left_out=self._described[row.file].left_out) for row in rows)

    def leave_out(self, paths: Iterable[str]) -> None:
        """Keep these images from all later jobs."""
        self._save(row._replace(left_out=LEFT_OUT) for row in self._known(paths))

    def take_in(self, paths: Iterable[str]) -> None:
        """Undo `leave_out`."""
        self._save(row._replace(left_out=self._described[row.file].left_out) for row in self._known(paths))

    def snapshot(self) -> Path:
        """Return a table of all images that never changes, so that a job can be resumed whatever is labeled later."""
        rows = list(map(self._as_data, self.rows.values()))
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

    def _as_data(self, row: Row) -> Row:
        """A split that we made covers only the labels that there were then."""
        return Row(*row[:4], "", row.left_out) if self._is_split_by_us else row

    def _save(self, changed: Iterable[Row]) -> None:
        edits = self.edits | {row.file: self._as_data(row) for row in changed}
        write_rows(self.path, [COLUMNS, *edits.values()])


@functools.lru_cache(maxsize=2)
def _read_manifest(path: Path, _time_of_change: int) -> dict[str, Row]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file)
    return {cells[0]: Row._make(cells) for cells in rows}


def _read_edits(path: Path) -> dict[str, Row]:
    """The user may have saved the table from a spreadsheet."""
    header, *rows = [row.cells for row in read_rows(path.read_bytes(), path.name, has_image_extension)] or [[]]
    if header != list(COLUMNS) or any(len(cells) > len(COLUMNS) for cells in rows):
        raise UserError(f"{path} must have exactly these columns: {', '.join(COLUMNS)}. Restore them.")
    return {cells[0]: Row(*cells) for cells in rows}
