"""The options that say how to read a dataset. They mean the same in every command."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from dinov2_win.commands.base import Configured
from dinov2_win.config.flags import Form, dataset_flag, flag
from dinov2_win.data.datasets.specs import locate, locate_masks
from dinov2_win.data.listing.file_types import extension
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest
from dinov2_win.data.manifest.tables.rows import SPREADSHEET_EXTENSIONS, TEXT_EXTENSIONS
from dinov2_win.data.manifest.targets import TASKS
from dinov2_win.system import logs

_LARGEST_QUICK_TABLE = 1 << 20  # bytes, which take about a second to read


def _column_flag(role: str, help: str) -> Any:
    return flag(None, help, metavar="NAME", setting=f"data.{role}_column")


def _filter_flag(setting: str, help: str) -> Any:
    return flag((), help, form=Form.REPEATED, metavar="GLOB", setting=setting)


@dataclass(frozen=True, kw_only=True)
class ReadsData(Configured):
    """A request that names datasets."""

    heading: ClassVar[str] = (
        "datasets: A dataset is a folder, an image, a zip or tar file, a CSV or Excel table or a list of paths. Its "
        "flag may repeat. Columns go by their names, or by their numbers from 1."
    )

    include: Sequence[str] = _filter_flag("data.include", 'use only the files that match, such as "*.tif"; may repeat')
    exclude: Sequence[str] = _filter_flag(
        "data.exclude",
        "leave out the files or folders that match; may repeat. With --slurm, a plain name that matches no file is "
        "that of machines to avoid, such as node3,node7",
    )
    image_folder: str | None = flag(
        None,
        "where a table's files are (default: in or just below its folder)",
        metavar="DIR",
        setting="data.image_folder",
    )
    file_column: str | None = _column_flag("file", "a table's column of files (default: by the usual names)")
    label_column: str | None = flag(
        None,
        "its column of labels; or folders, folders:LEVEL, or none. For tags in several columns, repeat it",
        form=Form.SOURCES,
        metavar="NAME",
        setting="data.label_column",
    )
    split_column: str | None = _column_flag(
        "split", "its column of train, val and test; or NAME=VALUE for val, or none"
    )
    group_column: str | None = _column_flag(
        "group", "its column of patients or scenes, which no split divides; or folders:LEVEL, or none"
    )
    mask_column: str | None = _column_flag("mask", "its column of masks, or none")


def task_flag() -> Any:
    """Return the option `--task`."""
    about = "what is to be learned: one class, several, a number, masks, or what is not good (default: by the labels)"
    return flag(None, about, choices=TASKS, setting="data.task")


def good_class_flag() -> Any:
    """Return the option `--good-class`."""
    return flag(None, "for anomalies: the label of the good images", metavar="NAME", setting="data.good_class")


def masks_flag() -> Any:
    """Return the option `--masks`."""
    return dataset_flag(
        "", 'their masks, if those are not found: a folder, a JSON file, or a pattern such as "*_gt.png"'
    )


def check_data(request: DataRequest, reads_tables: bool = True) -> None:
    """Refuse data that is not there, and the mistakes in small tables, before the ranks take seconds to start."""
    texts = filter(None, [request.data, request.val_data, request.selection_data, *request.test_data])
    paths = [path for text in texts for path in locate(text)]
    for masks in filter(None, [request.masks, request.val_masks]):
        locate_masks(masks)
    are_tables = all(extension(path.name) in TEXT_EXTENSIONS | SPREADSHEET_EXTENSIONS for path in paths)
    if reads_tables and are_tables and sum(path.stat().st_size for path in paths) <= _LARGEST_QUICK_TABLE:
        with logs.silenced():
            read_manifest(request)
