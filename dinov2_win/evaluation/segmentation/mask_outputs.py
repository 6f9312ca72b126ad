"""The files of predicted masks: naming them, writing them, and keeping them apart from the images."""

import contextlib
import functools
import logging
from collections import Counter
from pathlib import Path, PurePosixPath

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.label_masks import is_predicted_mask
from dinov2_win.errors import UserError
from dinov2_win.evaluation.output_kinds import PREDICTIONS_FILE
from dinov2_win.evaluation.results import LATEST_FILE
from dinov2_win.system import files, outputs, waiting
from dinov2_win.system.output_names import paths_inside, real_path

log = logging.getLogger(__name__)

MASK = outputs.Kind("a prediction", is_predicted_mask)


def mask_paths(images: Dataset, folder: Path) -> list[Path]:
    """Name each mask as its image. Where two would be one, as for `a.jpg` and `a.tif`, they keep their extensions."""
    names = []
    for index in range(len(images)):
        file = images.file_name(index)
        stem = file.removesuffix(PurePosixPath(file).suffix)
        position = "".join(f"_{key}{value}" for key, value in images.position(index).items())
        names.append((f"{stem}{position}.png", f"{file}{position}.png"))
    uses = Counter(short.casefold() for short, _ in names)
    wanted = [short if uses[short.casefold()] == 1 else long for short, long in names]
    return paths_inside(folder, wanted, reserved=[PREDICTIONS_FILE])


def save_mask(path: Path, content: bytes) -> None:
    """Write one mask, in a folder that may be new."""
    with contextlib.suppress(OSError):  # Writing then says why.
        path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path, content)
    waiting.heartbeat()


def without_predicted_masks(images: Dataset, output: Path) -> Dataset:
    """Leave out the masks that an earlier command has written among `images`, to `output` or to another folder."""
    real_output = real_path(output)

    @functools.cache
    def is_in_an_output(folder: Path) -> bool:
        """Only files there are opened. A killed `predict` leaves no table, so `output` counts without one."""
        if any((folder / name).is_file() for name in (PREDICTIONS_FILE, LATEST_FILE)):
            return True
        return real_path(folder) == real_output or (folder.parent != folder and is_in_an_output(folder.parent))

    def is_mask(index: int) -> bool:
        waiting.heartbeat()
        path = Path(images.source(index).path)
        return path.suffix == ".png" and is_in_an_output(path.parent) and is_predicted_mask(path)

    masks = np.fromiter(map(is_mask, range(len(images))), bool, len(images))
    if masks.all():
        raise UserError(f"All images found in {images.description} are predicted masks. Give the images themselves.")
    if masks.any():
        log.info("Leaving out %d masks that were predicted earlier.", masks.sum())
    return images.select(~masks)
