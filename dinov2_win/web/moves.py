"""Keeping the labels that were given on the page with their images, when those have moved."""

from pathlib import Path

from dinov2_win.data.datasets.dataset import as_prefix
from dinov2_win.system import files
from dinov2_win.web.labels import read_edits, tables_in, write_edits


def follow_move(folder: Path, old_root: Path, new_root: Path) -> None:
    """Point the labels in a dataset's `folder` to their images' new place."""
    old_prefix = as_prefix(old_root)
    new_prefix = as_prefix(new_root)

    def moved(cell: str) -> str:
        if not cell.startswith(old_prefix):
            return cell
        new_cell = new_prefix + cell.removeprefix(old_prefix)
        return new_cell if _has_moved(files.full_path(cell), files.full_path(new_cell), new_root) else cell

    for path in tables_in(folder):
        rows = list(read_edits(path).values())
        new_rows = [row._replace(file=moved(row.file), mask=moved(row.mask), group=moved(row.group)) for row in rows]
        if new_rows != rows:
            write_edits(path, new_rows)


def _has_moved(old: Path, new: Path, new_root: Path) -> bool:
    """The new root may also be a copy, or merely a folder above or below the old one."""
    if new_root.is_file():  # It is an archive.
        return True
    if not new.is_file():
        return False
    return not old.is_file() or (not old.is_relative_to(new_root) and old.stat().st_size == new.stat().st_size)
