"""Block-wise masks for the iBOT loss: rectangles of patches are hidden until there are enough (Bao et al., 2021)."""

import math

import numpy as np

from dinov2_win.config.schema import Ibot

_MIN_BLOCK_AREA = 4  # In patches.
_MAX_LOG_ASPECT = math.log(1 / 0.3)
_ATTEMPTS = 10


def draw_masks(rng: np.random.Generator, rows: int, grid: int, settings: Ibot) -> np.ndarray:
    """Return a bool mask [rows, grid * grid] that is true where a patch is hidden. Each row belongs to one crop."""
    masked_rows = int(rows * settings.mask_sample_probability)

    # Each masked row draws its ratio from its own slice of the range, so every batch covers the range evenly.
    min_ratio, max_ratio = settings.mask_ratio_min_max
    edges = np.linspace(min_ratio, max_ratio, masked_rows + 1)
    ratios = rng.uniform(low=edges[:-1], high=edges[1:])

    masks = np.zeros((rows, grid, grid), bool)
    for mask, ratio in zip(masks[:masked_rows], ratios, strict=True):
        _fill_mask(rng, mask, patches=int(mask.size * ratio))
    return rng.permutation(masks.reshape(rows, -1))


def _fill_mask(rng: np.random.Generator, mask: np.ndarray, patches: int) -> None:
    """Add blocks to an empty mask [grid, grid] until it hides that many patches, or no further block fits."""
    grid = len(mask)
    max_block_area = grid // 2 * grid
    remaining = patches
    while remaining > 0:
        added = _add_block(rng, mask, budget=min(remaining, max_block_area))
        if added == 0:
            return
        remaining -= added


def _add_block(rng: np.random.Generator, mask: np.ndarray, budget: int) -> int:
    """Hide a rectangle with 1 to `budget` new patches, and return their number, or 0 if every attempt fails."""
    grid = len(mask)
    # Each u is uniform from 0 to 1.
    for u_area, u_aspect, u_top, u_left in rng.random((_ATTEMPTS, 4)).tolist():
        area = _MIN_BLOCK_AREA + u_area * (budget - _MIN_BLOCK_AREA)
        aspect = math.exp((2 * u_aspect - 1) * _MAX_LOG_ASPECT)
        height = round(math.sqrt(area * aspect))
        width = round(math.sqrt(area / aspect))
        if height >= grid or width >= grid:
            continue

        top = int(u_top * (grid - height + 1))
        left = int(u_left * (grid - width + 1))
        block = mask[top : top + height, left : left + width]
        new_patches = block.size - int(np.count_nonzero(block))
        if 0 < new_patches <= budget:
            block[:] = True
            return new_patches
    return 0
