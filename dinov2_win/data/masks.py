"""Block-wise masks for the iBOT loss."""

import math

import numpy as np

from dinov2_win.config.schema import Ibot

_MIN_AREA = 4
_LOG_ASPECT = math.log(1 / 0.3)


def draw_masks(rng: np.random.Generator, rows: int, grid: int, settings: Ibot) -> np.ndarray:
    """[rows, grid * grid] bool. The masked rows spread their ratios evenly over the range."""
    masks = np.zeros((rows, grid, grid), bool)
    count = int(rows * settings.mask_sample_probability)
    edges = np.linspace(settings.mask_ratio_min_max[0], settings.mask_ratio_min_max[1], count + 1)
    for mask, ratio in zip(masks, rng.uniform(edges[:-1], edges[1:])):
        missing = int(mask.size * ratio)
        while missing and (added := _add_block(rng, mask, min(missing, grid // 2 * grid))):
            missing -= added
    return rng.permutation(masks.reshape(rows, -1))


def _add_block(rng: np.random.Generator, mask: np.ndarray, budget: int) -> int:
    """Mask a rectangle with 1 to `budget` new patches, and return how many; 0 if ten attempts fail."""
    grid = len(mask)
    for u_area, u_aspect, u_top, u_left in rng.random((10, 4)).tolist():
        area = _MIN_AREA + u_area * (budget - _MIN_AREA)
        aspect = math.exp((2 * u_aspect - 1) * _LOG_ASPECT)
        height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if height < grid and width < grid:
            top, left = int(u_top * (grid - height + 1)), int(u_left * (grid - width + 1))
            block = mask[top : top + height, left : left + width]
            new = block.size - int(np.count_nonzero(block))
            if 0 < new <= budget:
                block[:] = True
                return new
    return 0
