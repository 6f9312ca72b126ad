"""The flags that describe a dataset. They mean the same in every command."""

import argparse
from typing import Any

from dinov2_win.cli.parsing import Parser

KINDS = "DIR|FILE"
_SETTINGS = (
    "include",
    "exclude",
    "image_folder",
    "file_column",
    "label_column",
    "split_column",
    "group_column",
    "mask_column",
)


class AppendSource(argparse.Action):
    """Lets a flag repeat, and stores its sources as one text, with a line for each."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, value if earlier is None else f"{earlier}\n{value}")


def add_dataset(parser: Parser, *flags: str, help: str, required: bool = False) -> None:
    """Add a flag that names a dataset."""
    parser.add_argument(*flags, action=AppendSource, required=required, metavar=KINDS, help=help)


def add_data_options(parser: Parser) -> None:
    """Add the flags that filter datasets, and that say how to read a table."""
    about = (
        "A dataset is a folder, an image, a zip or tar file, a CSV or Excel table or a list of paths. Its flag may "
        "repeat. Columns go by their names, or by their numbers from 1."
    )
    add = parser.add_argument_group("datasets", about).add_argument
    add("--include", action="append", metavar="GLOB", help='use only the files that match, such as "*.tif"; may repeat')
    add(
        "--exclude",
        action="append",
        metavar="GLOB",
        help="leave out the files or folders that match; may repeat. With --slurm, a plain name that matches no file "
        "is that of machines to avoid, such as node3,node7",
    )
    add("--image-folder", metavar="DIR", help="where a table's files are (default: in or just below its own folder)")
    add("--file-column", metavar="NAME", help="a table's column of files (default: by the usual names)")
    add("--label-column", metavar="NAME", help="its column of classes; or folders, or none")
    add("--split-column", metavar="NAME", help="its column of train, val and test; or NAME=VALUE for val, or none")
    add("--group-column", metavar="NAME", help="its column of patients or scenes, which no split divides; or none")
    add("--mask-column", metavar="NAME", help="its column of masks, or none")


def data_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Return the values of those flags, by the keys of their settings."""
    return {f"data.{name}": getattr(args, name) for name in _SETTINGS}
