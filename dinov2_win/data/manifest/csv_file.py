"""Writing a manifest as a CSV file, which opens in a spreadsheet and is valid `--data`."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from dinov2_win.data.datasets.dataset import as_plain_location, as_prefix
from dinov2_win.data.listing import reasons
from dinov2_win.data.listing.file_types import folder_order
from dinov2_win.data.manifest.groups import IDENTICAL
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.manifest import EMPTY_MASK, NO_MASK, Manifest
from dinov2_win.system import files, outputs, waiting

COLUMNS = ("file", "label", "mask", "group", "split", "left_out")
EMPTY = "empty"  # in the column of masks
NAMELESS_GROUPS = "the manifest"  # the origin of the groups that are called after one of their files

# What a spreadsheet would run, or what would not read back as it is. A plain number is neither.
_NEEDS_A_QUOTE = re.compile(r"(?![+-]?[\d.]+(e[+-]\d+)?$)'*[=+\-@\s]")


MANIFEST = outputs.Kind("a manifest without any edits", outputs.has_receipt)


def is_header(cells: Iterable[str]) -> bool:
    """Return whether a row has the headings of a manifest. Its user may have added others."""
    return set(COLUMNS) <= set(cells)


def as_cell(text: str) -> str:
    """Return a label as a cell that a spreadsheet shows as text."""
    return f"'{text}" if _NEEDS_A_QUOTE.match(text) else text


def from_cell(cell: str) -> str:
    """Undo `as_cell`."""
    return cell[1:] if cell.startswith("'") and _NEEDS_A_QUOTE.match(cell[1:]) else cell


def path_as_cell(path: str) -> str:
    """Do the same for a file's path, which stays a path to that file."""
    return f"./{path}" if _NEEDS_A_QUOTE.match(path) else path


def write_manifest(manifest: Manifest, path: Path, folder: Path | None = None) -> None:
    """Write a row for each file. Those below `folder`, which is that of `path` by default, get relative paths."""
    write_rows(path, itertools.chain([COLUMNS], _rows(manifest, folder or path.parent)))
    outputs.keep_receipt(path)


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write rows whose cells go by their `columns`, and may be lacking."""
    write_rows(path, itertools.chain([columns], ([row.get(column, "") for column in columns] for row in rows)))


def write_rows(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file that opens in a spreadsheet."""
    content = io.StringIO(newline="")
    csv.writer(content).writerows(rows)
    # The byte order mark of "utf-8-sig" tells Excel that this is UTF-8.
    files.write_atomically(path, content.getvalue().encode("utf-8-sig", errors="backslashreplace"))


def _rows(manifest: Manifest, folder: Path) -> Iterator[tuple[str, ...]]:
    prefix = as_prefix(folder)

    def cells_of(locations: Iterable[str]) -> list[str]:
        waiting.heartbeat()
        return [path_as_cell(location.removeprefix(prefix)) for location in locations]

    cells = cells_of(manifest.files.plain_locations())
    other_cells = cells_of(as_plain_location(other.location) for other in manifest.others)
    others = dict(zip(other_cells, (other.reason for other in manifest.others), strict=True))
    rows_by_cell = _rows_to_write(manifest, cells)
    for mask in manifest.masks[manifest.masks >= 0].tolist():
        others.pop(cells[mask], None)

    labels, masks, groups, splits, left_out = (
        column.tolist()
        for column in (manifest.labels, manifest.masks, manifest.groups, manifest.splits, manifest.left_out)
    )
    group_names = _group_names(manifest)
    is_shared = (np.bincount(manifest.groups) > 1).tolist()
    split_names = {split: split.name.lower() if split else "" for split in Split}
    cell_of_text = functools.cache(as_cell)
    mask_cells = {NO_MASK: "", EMPTY_MASK: EMPTY}
    for cell in sorted([*rows_by_cell, *(others.keys() - rows_by_cell.keys())], key=folder_order):
        row = rows_by_cell.get(cell)
        reason = others[cell] if row is None else left_out[row]
        if row is None or reason in (reasons.MASK, reasons.UNUSED_MASK):
            yield cell, "", "", "", "", reason
            continue
        mask = mask_cells[masks[row]] if masks[row] < 0 else cells[masks[row]]
        group = group_names.setdefault(groups[row], cell) if is_shared[groups[row]] else group_names.get(row, cell)
        yield cell, cell_of_text(labels[row]), mask, group, split_names[splits[row]], cell_of_text(reason)


def _rows_to_write(manifest: Manifest, cells: list[str]) -> dict[str, int]:
    """A mask stands in its image's row. A file that two sources have gets the row in which it is used."""
    least_used_first = np.lexsort((manifest.splits, manifest.is_used)).tolist()
    rows_by_cell = {cells[row]: row for row in least_used_first}
    for mask in set(manifest.masks[manifest.masks >= 0].tolist()):
        if manifest.left_out[rows_by_cell.get(cells[mask], mask)]:
            rows_by_cell.pop(cells[mask], None)
    return rows_by_cell


def _group_names(manifest: Manifest) -> dict[int, str]:
    """Return what the data calls its groups. Where two would get one name, the second stays nameless."""
    names: dict[int, str] = {}
    taken = set()
    for origin, keys in manifest.group_keys.items():
        if origin in (IDENTICAL, NAMELESS_GROUPS):
            continue
        for key, group in sorted(set(zip(keys, manifest.groups.tolist(), strict=True))):
            if key and group not in names and key not in taken:
                names[group] = as_cell(key)
                taken.add(key)
    return names
