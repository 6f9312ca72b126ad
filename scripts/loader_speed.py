"""Measures a loader worker's time for each image, beside the original's pipeline."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from dinov2_win.config import Config, build_config, find_config, read_settings, resolve, with_values
from dinov2_win.data.loading.loader import Loader
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.data.transforms import multi_crop
from dinov2_win.data.transforms.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from dinov2_win.diagnostics.measurement import (
    Candidates,
    Row,
    format_table,
    median_seconds,
    millisecond_rows,
    speedup_row,
)
from dinov2_win.diagnostics.suite import IMAGENET_SIZE, write_photos
from dinov2_win.distributed.context import DistContext

_CAMERA_SIZE = (4000, 3000)
_ROUNDS = 6


def main() -> None:
    """Time the decoding and augmenting of small and of large photos on one thread, beside the original's way."""
    torch.set_num_threads(1)
    config = build_config(read_settings(find_config("vits14")))
    with tempfile.TemporaryDirectory() as scratch:
        for (width, height), count in ((IMAGENET_SIZE, 32), (_CAMERA_SIZE, 4)):
            folder = write_photos(Path(scratch, str(width)), (width, height), count)
            rows = _compare_with_pil(DistContext(), config, folder, f"{width} x {height} JPEG", _ROUNDS)
            print(format_table("loader", rows))


def _compare_with_pil(dist_ctx: DistContext, config: Config, folder: Path, label: str, rounds: int) -> list[Row]:
    """Time both pipelines on all of `folder`, which makes one micro-batch."""
    paths = list(folder.iterdir())
    load_with_pil = _pil_pipeline(config)
    config = with_values(config, {"train.batch_size_per_gpu": len(paths), "train.global_batch_size": None})
    loader = Loader(open_dataset(str(folder)), resolve(config), dist_ctx.device, torch.float32, workers=0)
    buffer = np.empty(multi_crop.buffer_bytes(config, loader.spec), np.uint8)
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


if __name__ == "__main__":
    main()
