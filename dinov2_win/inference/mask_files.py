"""The names of predicted masks, and their files: PNG, or for a scene a tiled TIFF on the scene's own grid."""

import contextlib
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.images.label_masks import IGNORED, SOFTWARE, Legend
from dinov2_win.data.images.tiff import GDAL_NODATA_TAG
from dinov2_win.inference.output_kinds import PREDICTIONS_FILE
from dinov2_win.system import files, waiting
from dinov2_win.system.output_names import paths_inside

_TIFF_TILE = 256


def mask_paths(images: Dataset, folder: Path, extensions: Sequence[str] | None = None) -> list[Path]:
    """Name each mask as its image. Where two would be one, as for `a.jpg` and `a.tif`, they keep their extensions."""
    names = []
    for index in range(len(images)):
        file = images.file_name(index)
        stem = file.removesuffix(PurePosixPath(file).suffix)
        position = "".join(f"_{key}{value}" for key, value in images.position(index).items())
        ending = f"{position}.{extensions[index] if extensions else 'png'}"
        names.append((stem + ending, file + ending))
    uses = Counter(short.casefold() for short, _ in names)
    wanted = [short if uses[short.casefold()] == 1 else long for short, long in names]
    return paths_inside(folder, wanted, reserved=[PREDICTIONS_FILE])


def save_mask(path: Path, content: files.Content) -> None:
    """Write one mask, in a folder that may be new."""
    with contextlib.suppress(OSError):  # Writing then says why.
        files.make_folder(path.parent)
    files.write_atomically(path, content)
    waiting.heartbeat()


def save_streamed_mask(path: Path, stream: Callable[[BinaryIO], None]) -> None:
    """Do the same for a `stream` that can be written only once. A temporary file keeps it, for any further attempts."""
    with files.scratch_folder() as scratch:
        whole = Path(scratch, "mask")
        files.write_atomically(whole, stream, seconds=0)

        def copy(file: BinaryIO) -> None:
            with whole.open("rb") as source:
                shutil.copyfileobj(source, file)

        save_mask(path, copy)


def write_tiff(
    file: BinaryIO, bands: Iterable[np.ndarray], shape: tuple[int, int], legend: Legend, geo_tags: Sequence[Any]
) -> None:
    """Write the class numbers of `bands` of rows as they come. IGNORED becomes the file's value for no data."""
    import tifffile

    values = legend.stored_values()
    gap = next(own for own in (255, 254, 65535) if own not in values)
    table = np.full(IGNORED + 1, gap, np.uint8 if max(*values, gap) < 256 else np.uint16)
    table[: len(values)] = values
    colormap = None
    if legend.has_colors:
        colormap = np.zeros((3, 256**table.itemsize), np.uint16)
        colormap[:, values] = legend.colors().T.astype(np.uint16) * 257
    tifffile.imwrite(
        file,
        (table[tile] for tile in _tiles_of(bands)),
        shape=shape,
        dtype=table.dtype,
        tile=(_TIFF_TILE, _TIFF_TILE),
        compression="zlib",
        colormap=colormap,
        photometric="minisblack" if colormap is None else "palette",
        software=SOFTWARE,
        metadata=None,
        maxworkers=1,
        bigtiff=shape[0] * shape[1] > 1 << 31,
        extratags=[*geo_tags, (GDAL_NODATA_TAG, "s", 0, str(gap), True)],
    )


def _tiles_of(bands: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Cut bands of any heights into a TIFF's tiles, row by row."""

    def cut(rows: np.ndarray) -> list[np.ndarray]:
        return [rows[:, left : left + _TIFF_TILE] for left in range(0, rows.shape[1], _TIFF_TILE)]

    rest = None
    for band in bands:
        rest = band if rest is None else np.concatenate([rest, band])
        while len(rest) >= _TIFF_TILE:
            yield from cut(rest[:_TIFF_TILE])
            rest = rest[_TIFF_TILE:]
    if rest is not None and len(rest):
        yield from cut(rest)
