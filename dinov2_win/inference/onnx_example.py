"""Applies the model in this folder to image files, and prints a CSV table of its answers.

    python example.py IMAGE...

It needs numpy, Pillow and onnxruntime, and for images with more bands or with deep colors tifffile and imagecodecs. A
segmenter writes a mask for each image into the folder `masks`, below the current one. model.json says what
the model takes and gives.
"""

import csv
import glob
import io
import itertools
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps, UnidentifiedImageError

FOLDER = Path(__file__).resolve().parent
BITS_PER_SAMPLE = 258  # a tag of TIFF
WINDOW_STRIDE = 341 / 512
MOST_WINDOW_SIDES = 16  # A longer image is squeezed to this.


class Model:
    """The network, with all that comes before it and after it."""

    def __init__(self, folder: Path = FOLDER) -> None:
        self.settings = json.loads((folder / "model.json").read_bytes())
        self.view = self.settings["preprocessing"]
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")

    def read(self, path: Path, needed_short_side: int | None = None) -> np.ndarray:
        """Return an upright image in 8 bits, [H, W, C]. A large JPEG may come back smaller, if that is enough."""
        channels = len(self.view["mean"])
        bands = read_bands(path) if channels not in (1, 3) or has_deep_colors(path) else None
        if bands is not None and (channels != 1 or bands.shape[2] == 1):
            return self._to_8_bits(bands[..., :channels])
        image: Image.Image = Image.open(path) if bands is None else Image.fromarray(self._to_8_bits(bands[..., :3]))
        if needed_short_side:
            fraction = needed_short_side / min(image.size)
            image.draft(None, (math.ceil(image.width * fraction), math.ceil(image.height * fraction)))
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(self._to_8_bits(np.asarray(image)[..., None])[..., 0])
        elif image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.atleast_3d(np.asarray(image.convert("RGB" if channels == 3 else "L")))

    def run(self, views: list[np.ndarray]) -> np.ndarray:
        """Return the network's outputs for square views in 8 bits."""
        images = (np.stack(views) / 255 - self.view["mean"]) / self.view["std"]
        return self.session.run(None, {"images": images.transpose(0, 3, 1, 2).astype(np.float32)})[0]

    def label(self, pixels: np.ndarray) -> str:
        """Return an image's class, its tags, its number, or whether it is an anomaly."""
        (outputs,) = self.run([self._view_of(pixels)])
        task, classes = self.settings["task"], self.settings["classes"]
        if task == "multilabel":
            return "|".join(name for name, probability in zip(classes, outputs) if probability > 0.5) or "(none)"
        if task == "regress":
            return f"{outputs[0]:.7g}" if abs(outputs[0]) < 1000 else f"{outputs[0]:.4f}"
        if task == "anomaly":
            return classes[int(outputs[0] > self.settings["threshold"])]
        return classes[outputs.argmax()]

    def segment(self, pixels: np.ndarray) -> np.ndarray:
        """Return each pixel's class, by the mean scores over square windows that are as large as the short side."""
        side = self.view["image_size"]
        if not self.settings["takes_windows"]:
            return enlarge(self.run([resize(pixels, side, side)])[0], *pixels.shape[:2]).argmax(0)
        scale = side / min(pixels.shape[:2])
        height, width = (min(round(length * scale), MOST_WINDOW_SIDES * side) for length in pixels.shape[:2])
        resized = resize(pixels, width, height)
        sums = np.zeros((len(self.settings["classes"]), height, width), np.float32)
        counts = np.zeros((height, width), np.float32)
        for rows, columns in windows(height, width, side, stride=max(round(WINDOW_STRIDE * side), 1)):
            sums[:, rows, columns] += self.run([resized[rows, columns]])[0]
            counts[rows, columns] += 1
        return enlarge(sums / counts, *pixels.shape[:2]).argmax(0)

    def tiles(self, pixels: np.ndarray) -> list[tuple[slice, slice]]:
        """Return the parts that the model takes as images of their own."""
        size = self.settings["tile_size"] or max(pixels.shape)
        height, width = pixels.shape[:2]
        return list(windows(height, width, size, stride=size))

    def write_mask(self, pixels: np.ndarray, path: Path) -> None:
        """Segment an image, and write the values or the colors that the model's own masks had."""
        classes = np.zeros(pixels.shape[:2], np.uint8)
        for tile in reversed(self.tiles(pixels)):
            classes[tile] = self.segment(pixels[tile])
        values = np.array(self.settings["mask_colors"] or self.settings["mask_values"])
        Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16)[classes]).save(path)

    def _view_of(self, pixels: np.ndarray) -> np.ndarray:
        """Squeeze the whole image into the square, or else resize its short side and take the middle."""
        size = self.view["image_size"]
        if self.view["squeezes"]:
            return resize(pixels, size, size)
        height, width = pixels.shape[:2]
        resized = [int(self.settings["short_side"] * length / min(width, height)) for length in (width, height)]
        left, top = (round((length - size) / 2) for length in resized)
        box = np.array([left, top, left + size, top + size]) * ([width, height] * 2) / (resized * 2)
        return resize(pixels, size, size, tuple(box))

    def _to_8_bits(self, values: np.ndarray) -> np.ndarray:
        """Stretch deeper values between black and white: as the model has learned, or else by the image's own."""
        if values.dtype == np.uint8:
            return values
        sample = values[:: max(len(values) // 256, 1), :: max(values.shape[1] // 256, 1)]
        limits = self.view["value_range"] or np.percentile(sample[np.isfinite(sample)], (0.1, 99.9))
        black, white = np.array(limits, np.float32).reshape(-1, 2).T
        scaled = (values.astype(np.float32) - black) * (255 / (white - black))
        return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def windows(height: int, width: int, side: int, stride: int) -> Iterator[tuple[slice, slice]]:
    """Cover an image with squares. The last in each direction moves inward."""

    def spans(length: int) -> list[slice]:
        last = max(length - side, 0)
        return [slice(min(start, last), min(start, last) + side) for start in range(0, last + stride, stride)]

    return ((rows, columns) for rows in spans(height) for columns in spans(width))


def has_deep_colors(path: Path) -> bool:
    """Return whether Pillow would lose some of an image's bits, or cannot open it."""
    try:
        with Image.open(path) as image:
            is_deep = max(getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE, [8])) > 8 or ";16" in str(image.tile)
            return is_deep and len(image.getbands()) >= 3 and image.format in ("TIFF", "PNG")
    except UnidentifiedImageError:
        return path.suffix.lower() in (".tif", ".tiff")


def read_bands(path: Path) -> np.ndarray:
    """Return the values [H, W, bands] of a TIFF or PNG file, as they are stored."""
    if path.suffix.lower() == ".png":
        import imagecodecs

        return imagecodecs.png_decode(path.read_bytes())
    import tifffile

    bands = np.atleast_3d(tifffile.imread(path))
    return np.moveaxis(bands, 0, 2) if bands.shape[0] < bands.shape[2] else bands


def resize(pixels: np.ndarray, width: int, height: int, box: Any = None) -> np.ndarray:
    """Resize [H, W, C] with Pillow's bicubic interpolation."""
    planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0))
    return np.dstack([np.asarray(plane.resize((width, height), Image.Resampling.BICUBIC, box)) for plane in planes])


def enlarge(scores: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize [classes, h, w] bilinearly."""
    for axis, length in ((1, height), (2, width)):
        last = scores.shape[axis] - 1
        places = ((np.arange(length) + 0.5) * (last + 1) / length - 0.5).clip(0, last)
        below = places.astype(int)
        shares = np.expand_dims(places - below, [own for own in range(3) if own != axis]).astype(np.float32)
        scores = (1 - shares) * scores.take(below, axis) + shares * scores.take(np.minimum(below + 1, last), axis)
    return scores


def as_cell(text: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    is_number = text.lstrip("+-").replace(".", "", 1).replace("e-", "").replace("e+", "").isdecimal()
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) and not is_number else text


def free_path(folder: Path, stem: str) -> Path:
    """Return the name of a PNG file that replaces no other."""
    folder.mkdir(exist_ok=True)
    paths = (folder / f"{stem}{f' ({number})' if number > 1 else ''}.png" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def files_named(words: list[str]) -> list[str]:
    """Expand patterns such as `*.png`, which Windows leaves to the program."""
    names = []
    for word in words:
        found = [word] if Path(word).is_file() else sorted(glob.glob(word))
        if not found or not all(Path(name).is_file() for name in found):
            sys.exit(f"{word} is not a file, or a pattern of files.")
        names += found
    return names


def main() -> None:
    """Print a row for each image that the command line names, or for each of its tiles."""
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    names = files_named(sys.argv[1:])
    Image.MAX_IMAGE_PIXELS = None
    model = Model()
    is_segmenter = model.settings["task"] == "segment"
    has_tiles = bool(model.settings["tile_size"]) and not is_segmenter
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(
        ["file", "mask"] if is_segmenter else ["file", "label", "x", "y"] if has_tiles else ["file", "label"]
    )
    for name in names:
        if is_segmenter:
            path = free_path(Path("masks"), Path(name).stem)
            model.write_mask(model.read(Path(name)), path)
            table.writerow([as_cell(name), path.as_posix()])
            continue
        pixels = model.read(Path(name), None if has_tiles else 4 * model.settings["short_side"])
        for rows, columns in model.tiles(pixels):
            position = [columns.start, rows.start] if has_tiles else []
            table.writerow([as_cell(name), as_cell(model.label(pixels[rows, columns])), *position])


if __name__ == "__main__":
    main()
