"""The files of predicted masks: naming them and writing them."""

import contextlib
from collections import Counter
from pathlib import Path, PurePosixPath

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.label_masks import is_predicted_mask
from dinov2_win.evaluation.output_kinds import PREDICTIONS_FILE
from dinov2_win.system import files, outputs, waiting
from dinov2_win.system.output_names import paths_inside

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
