"""Measures data loading: a worker's time for each image, and the cost of indexing very many files."""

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
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from dinov2_win.diagnostics.measurement import Candidates, Row, median_seconds, millisecond_rows, speedup_row
from dinov2_win.diagnostics.synthetic_photos import CAMERA_SIZE, IMAGENET_SIZE, write_photos
from dinov2_win.distributed.context import DistContext


def measure_loading(dist_ctx: DistContext, config: Config, scratch: Path, rounds: int) -> list[Row]:
    """Time the decoding and augmenting of small and of large photos on one thread, beside the original's way."""
    torch.set_num_threads(1)
    small = write_photos(scratch / "small", IMAGENET_SIZE, count=32)
    large = write_photos(scratch / "large", CAMERA_SIZE, count=4)
    return [
        *_compare_with_pil(dist_ctx, config, small, "500 x 375 JPEG", rounds),
        *_compare_with_pil(dist_ctx, config, large, "4000 x 3000 JPEG", rounds),
    ]


def measure_indexing(dist_ctx: DistContext, config: Config, folder: Path) -> list[Row]:
    """Open a dataset with two workers for each rank. Return the slowest rank's time, and all ranks' memory."""
    process = psutil.Process()
    start = time.perf_counter()
    bytes_before = process.memory_info().rss
    with Loader(open_dataset(str(folder)), resolve(config), dist_ctx.device, torch.float32, workers=2) as loader:
        loader.job(0, 0)  # this draws the order of the samples, which counts as part of the index
        index_bytes = process.memory_info().rss - bytes_before
        next(loader.stream(range(10), range(1)))
        seconds = time.perf_counter() - start
        total_bytes = sum(member.memory_info().rss for member in [process, *process.children()])
    return [
        Row("time to the first batch", max(dist_ctx.all_gather_object(seconds)), "s"),
        Row("index in all processes", sum(dist_ctx.all_gather_object(index_bytes)) / 1e6, "MB"),
        Row("all processes", sum(dist_ctx.all_gather_object(total_bytes)) / 1e6, "MB"),
    ]


def _compare_with_pil(dist_ctx: DistContext, config: Config, folder: Path, label: str, rounds: int) -> list[Row]:
    """Time both pipelines on all of `folder`, which makes one micro-batch."""
    paths = list(folder.iterdir())
    load_with_pil = _pil_pipeline(config)
    config = with_values(config, {"train.batch_size_per_gpu": len(paths), "train.global_batch_size": None})
    loader = Loader(open_dataset(str(folder)), resolve(config), dist_ctx.device, torch.float32, workers=0)
    buffer = np.empty(multi_crop.buffer_bytes(config), np.uint8)
    jobs = (loader.job(step, 0) for step in range(rounds + 1))

    candidates: Candidates = {
        "ours": lambda: multi_crop.make_micro_batch(next(jobs), buffer),
        "PIL": lambda: [load_with_pil(path) for path in paths],
    }
    seconds = median_seconds(dist_ctx, candidates, rounds)
    seconds_per_image = {f"{label}, {name}": total / len(paths) for name, total in seconds.items()}
    speedup = speedup_row(f"{label}, ours against PIL", seconds["ours"], baseline_seconds=seconds["PIL"])
    return [*millisecond_rows(seconds_per_image), speedup]


def _pil_pipeline(config: Config) -> Callable[[Path], list[torch.Tensor]]:
    """Return a function that augments each crop of a file on its own with PIL, as the original does."""
    from torchvision import transforms

    def view(size: int, scale: list[float], p_blur: float, p_solarize: float = 0) -> transforms.Compose:
        return transforms.Compose(
            [
                transforms.RandomResizedCrop(size, scale, interpolation=transforms.InterpolationMode.BICUBIC),
                transforms.RandomHorizontalFlip(),
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
                transforms.RandomGrayscale(p=0.2),
                transforms.RandomApply([transforms.GaussianBlur(9, sigma=(0.1, 2))], p=p_blur),
                transforms.RandomSolarize(128, p=p_solarize),
                transforms.ToTensor(),
                transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
            ]
        )

    crops = config.crops
    blur_first, blur_second, blur_local = crops.blur_probabilities
    global_views = [
        view(crops.global_crops_size, crops.global_crops_scale, p_blur=blur_first),
        view(crops.global_crops_size, crops.global_crops_scale, p_blur=blur_second, p_solarize=0.2),
    ]
    local_views = [view(crops.local_crops_size, crops.local_crops_scale, p_blur=blur_local)] * crops.local_crops_number

    def load(path: Path) -> list[torch.Tensor]:
        with Image.open(path) as file:
            image = file.convert("RGB")
        return [transform(image) for transform in global_views + local_views]

    return load
