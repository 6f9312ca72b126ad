"""How a trained model expects its images, and the worker's job that prepares one view of each for evaluation."""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from dinov2_win.config import Config
from dinov2_win.config.schema import Data
from dinov2_win.data.images.decoding import Decoding, decode
from dinov2_win.data.images.image_ref import ImageRef, UnreadableImage
from dinov2_win.data.images.pixel_cache import cached_pixels, pixel_cache
from dinov2_win.data.transforms.boxes import Box, random_box
from dinov2_win.data.transforms.resizing import Resolution, cached_reduction, resize
from dinov2_win.errors import UserError
from dinov2_win.system.disk_cache import DiskCache
from dinov2_win.system.files import full_path

if TYPE_CHECKING:
    import torch

AnyImage = str | os.PathLike[str] | Image.Image | np.ndarray

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# The averages of those over the three colors.
_GRAY_MEAN = 0.449
_GRAY_STD = 0.226

_STANDARD_SIZE = 224
_STANDARD_CROP_FRACTION = 0.875  # 224 pixels out of 256.
_RANDOM_CROP_SCALE = (0.08, 1.0)
_DECODING_MARGIN = 4  # Decoding a JPEG at this multiple of the final resolution leaves the result as good as unchanged.


@dataclass(frozen=True)
class Preprocessing:
    """How to prepare an image for a model. This is stored with the weights, so its field names must stay."""

    image_size: int = _STANDARD_SIZE
    crop_fraction: float = _STANDARD_CROP_FRACTION  # The share of the short side that the central crop covers.
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    value_range: Sequence[float] | None = None
    stretch_each_image: bool = False  # Whether it was trained so. Otherwise a range that is lacking may be measured.
    squeezes: bool = False  # Whether the whole image is squeezed into the square, in place of its central crop.

    @classmethod
    def usual(cls, trained_size: int, patch: int, channels: int) -> "Preprocessing":
        """Return ImageNet's standard preprocessing. A model trained on smaller crops sees whole images at its size."""
        if trained_size < _STANDARD_SIZE:
            image_size = trained_size
            crop_fraction = 1.0
        else:
            image_size = _STANDARD_SIZE // patch * patch
            crop_fraction = _STANDARD_CROP_FRACTION
        if channels == 3:
            return cls(image_size, crop_fraction)
        return cls(image_size, crop_fraction, mean=(_GRAY_MEAN,) * channels, std=(_GRAY_STD,) * channels)

    @classmethod
    def from_config(cls, config: Config) -> "Preprocessing":
        """Return what `config` asks for, with the usual values where it says `auto`."""
        usual = cls.usual(config.crops.global_crops_size, config.student.patch_size, config.student.in_chans)
        return cls(
            image_size=config.evaluation.image_size or usual.image_size,
            crop_fraction=config.evaluation.crop_fraction or usual.crop_fraction,
            mean=usual.mean,
            std=usual.std,
            squeezes=bool(config.evaluation.squeeze),
        ).with_settings(config.data)

    def with_settings(self, settings: Data) -> "Preprocessing":
        """Return this with the normalization and the range that `settings` give, where they are not `auto`."""

        def for_each_channel(given: list[float] | None, own: Sequence[float]) -> Sequence[float]:
            return given * (len(own) // len(given)) if given else own

        return dataclasses.replace(
            self,
            mean=for_each_channel(settings.mean, self.mean),
            std=for_each_channel(settings.std, self.std),
            value_range=settings.value_range or (None if settings.stretch_each_image else self.value_range),
            stretch_each_image=settings.stretch_each_image or self.stretch_each_image,
        )

    @property
    def resized_size(self) -> int:
        """Return the length of an image's short side before the central crop."""
        return round(self.image_size / self.crop_fraction)

    @property
    def knows_deep_images(self) -> bool:
        """Whether it is settled how an image with over 8 bits is to be stretched."""
        return bool(self.value_range or self.stretch_each_image)

    def decoding(self, max_pixels: int = Decoding.max_pixels) -> Decoding:
        """Return how to decode images for this model."""
        return Decoding(channels=len(self.mean), value_range=self.value_range, max_pixels=max_pixels)


@dataclass
class ViewJob:
    """All that a worker needs to prepare one batch for evaluation."""

    refs: list[ImageRef]
    preprocessing: Preprocessing
    settings: Data
    seeds: list[int] | None = None  # With a seed for each image, a random crop and flip replace the central crop.

    def array(self, buffer: np.ndarray) -> np.ndarray:
        """Return the part of a flat buffer that holds this job's images, as [images, size, size, C]."""
        size = self.preprocessing.image_size
        channels = len(self.preprocessing.mean)
        return buffer.reshape(-1, size, size, channels)[: len(self.refs)]


class Made(NamedTuple):
    """What a worker reports of a batch, besides the views in its buffer."""

    digests: list[int]  # 0 for a corrupt image
    failures: dict[int, str]  # the reasons, by position


@dataclass(frozen=True)
class Preprocessor:
    """Prepares images for a model as `evaluate` and `embed` do."""

    preprocessing: Preprocessing

    def __call__(self, images: AnyImage | Sequence[AnyImage]) -> "torch.Tensor":
        """Turn a file, a Pillow image or an array [H, W, C] into a normalized [C, S, S], or a list into a batch."""
        import torch

        if isinstance(images, list | tuple):
            return torch.stack([self(image) for image in images])
        job = ViewJob([as_ref(images)], self.preprocessing, Data(cache_gb=0))
        buffer = np.empty(self.preprocessing.image_size**2 * len(self.preprocessing.mean), np.uint8)
        for reason in make_views(job, buffer).failures.values():
            raise ValueError(f"Cannot use {job.refs[0].name}: {reason}.")
        pixels = torch.from_numpy(job.array(buffer)[0]) / 255
        normalized = (pixels - torch.tensor(self.preprocessing.mean)) / torch.tensor(self.preprocessing.std)
        return normalized.permute(2, 0, 1).contiguous()


def as_ref(image: object, name: str = "the image") -> ImageRef:
    """Return where a file is, or else the pixels of a Pillow image or of an array under this `name`."""
    if isinstance(image, str | os.PathLike):
        return ImageRef(os.fspath(image), str(full_path(image)))
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        if image.has_transparency_data:  # It shows white, as in a file.
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image if image.mode.startswith(("I", "F")) or image.mode == "L" else image.convert("RGB")
    pixels = np.asarray(image)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "uif" or not pixels.size:
        raise UserError(f"Give a file, a Pillow image or an array [height, width, channels], not {image!r:.60}.")
    return ImageRef(name, pixels=pixels)


def make_views(job: ViewJob, buffer: np.ndarray) -> Made:
    """Fill `buffer` with one view of each image. A corrupt image stays black."""
    views = job.array(buffer)
    made = Made(digests=[0] * len(views), failures={})
    cache = pixel_cache(job.settings)
    for position, ref in enumerate(job.refs):
        try:
            views[position] = _view(job, ref, job.seeds[position] if job.seeds else None, cache)
        except UnreadableImage as error:
            views[position] = 0
            made.failures[position] = str(error)
        else:
            made.digests[position] = digest_of(views[position])
    return made


def as_viewed(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Return the square that a model sees of an image."""
    size = preprocessing.image_size
    if preprocessing.squeezes:
        return resize(pixels, (size, size))
    return _central_view(pixels, size, preprocessing.resized_size)


def digest_of(pixels: np.ndarray) -> int:
    """Return a number above 0 by which an image knows its copies."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:7]) + 1


def _view(job: ViewJob, ref: ImageRef, seed: int | None, cache: DiskCache | None) -> np.ndarray:
    size = job.preprocessing.image_size
    short_side = job.preprocessing.resized_size
    decoding = job.preprocessing.decoding(job.settings.max_pixels)

    def read() -> np.ndarray:
        return decode(ref, decoding, lambda width, height: _DECODING_MARGIN * short_side / min(width, height))

    if seed is None:  # This view is always the same, so it can be kept as it is.
        recipe = (decoding, size, short_side, job.preprocessing.squeezes)
        return cached_pixels(cache, [ref], recipe, lambda: as_viewed(read(), job.preprocessing))
    needed = Resolution.for_crops([(size, _RANDOM_CROP_SCALE[0])], job.settings.reduce_to)
    pixels = cached_reduction(ref, decoding, needed, cache) if needed.area else read()
    return _random_view(pixels, size, np.random.default_rng(seed))


def _random_view(pixels: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    height, width = pixels.shape[:2]
    box = random_box(rng, width, height, _RANDOM_CROP_SCALE)
    view = resize(pixels, (size, size), box)
    flip = rng.random() < 0.5
    return view[:, ::-1] if flip else view


def _central_view(pixels: np.ndarray, size: int, short_side: int) -> np.ndarray:
    """Resize the short side to `short_side`, and take the central square of `size`.

    Both happen in one step, since a very thin image would otherwise become a huge one first.
    """
    height, width = pixels.shape[:2]
    resized_width = int(short_side * width / min(width, height))
    resized_height = int(short_side * height / min(width, height))
    left = round((resized_width - size) / 2)
    top = round((resized_height - size) / 2)
    box_in_original = Box(
        left=left * width / resized_width,
        top=top * height / resized_height,
        right=(left + size) * width / resized_width,
        bottom=(top + size) * height / resized_height,
    )
    return resize(pixels, (size, size), box_in_original)
