"""A worker's time for each image, beside the original's pipeline; and the cost of indexing many files."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from dinov2_win.config import Config, resolve, with_values
from dinov2_win.data import multi_crop
from dinov2_win.data.loader import Loader
from dinov2_win.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from dinov2_win.data.specs import open_dataset
from dinov2_win.diagnostics.photos import write_photos
from dinov2_win.diagnostics.rounds import interleaved
from dinov2_win.diagnostics.rows import Row
from dinov2_win.distributed.context import DistContext


def pil_pipeline(config: Config) -> Callable[[Path], list[torch.Tensor]]:
    """Every crop augmented on its own with PIL, as the original does it."""
    from torchvision import transforms as t

    def view(size: int, scale: list[float], blur: float, solarize: float = 0) -> t.Compose:
        return t.Compose(
            [
                t.RandomResizedCrop(size, scale, interpolation=t.InterpolationMode.BICUBIC),
                t.RandomHorizontalFlip(),
                t.RandomApply([t.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                t.RandomGrayscale(0.2),
                t.RandomApply([t.GaussianBlur(9, (0.1, 2))], blur),
                t.RandomSolarize(128, solarize),
                t.ToTensor(),
                t.Normalize(IMAGENET_MEAN, IMAGENET_STD),
            ]
        )

    c, (first, second, local) = config.crops, config.crops.blur_probabilities
    views = [view(c.global_crops_size, c.global_crops_scale, *chances) for chances in ((first, 0), (second, 0.2))]
    views += [view(c.local_crops_size, c.local_crops_scale, local)] * c.local_crops_number

    def load(path: Path) -> list[torch.Tensor]:
        with Image.open(path) as file:
            image = file.convert("RGB")
        return [transform(image) for transform in views]

    return load


def measure(dist_ctx: DistContext, config: Config, scratch: Path, rounds: int) -> list[Row]:
    torch.set_num_threads(1)
    return [
        *_against_pil(dist_ctx, config, write_photos(scratch / "small", (500, 375), 32), "500 x 375", 2 * rounds),
        *_against_pil(dist_ctx, config, write_photos(scratch / "large", (4000, 3000), 4), "4000 x 3000", 2 * rounds),
    ]


def _against_pil(dist_ctx: DistContext, config: Config, folder: Path, label: str, rounds: int) -> list[Row]:
    paths, theirs = list(folder.iterdir()), pil_pipeline(config)
    config = with_values(config, {"train.batch_size_per_gpu": len(paths), "train.global_batch_size": None})
    loader = Loader(open_dataset(str(folder)), resolve(config), dist_ctx.device, torch.float32, workers=0)
    buffer, jobs = (
        np.empty(multi_crop.buffer_bytes(config), np.uint8),
        (loader.job(step, 0) for step in range(rounds + 1)),
    )
    candidates = {
        "ours": lambda: multi_crop.make_micro_batch(next(jobs), buffer),
        "PIL": lambda: list(map(theirs, paths)),
    }
    medians = interleaved(dist_ctx, candidates, rounds)
    rows = [Row(f"{label} JPEG, {name}", 1000 * seconds / len(paths), "ms") for name, seconds in medians.items()]
    return [*rows, Row(f"{label} JPEG, ours against PIL", medians["PIL"] / medians["ours"], "x as fast")]


def first_batch(dist_ctx: DistContext, config: Config, folder: Path) -> tuple[float, int, int]:
    """This rank's seconds to its first batch, the bytes that the index adds, and those of it and its workers."""
    me, start = psutil.Process(), time.perf_counter()
    before = me.memory_info().rss
    with Loader(open_dataset(str(folder)), resolve(config), dist_ctx.device, torch.float32, workers=2) as loader:
        loader.job(0, 0)
        index = me.memory_info().rss - before
        next(loader.stream(range(10), range(1)))
        return time.perf_counter() - start, index, sum(p.memory_info().rss for p in (me, *me.children()))
