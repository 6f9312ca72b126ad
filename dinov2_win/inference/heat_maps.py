"""Showing where an image is odd."""

import numpy as np

_RED = (230, 30, 20)
_MOST_OPACITY = 0.7


def painted(pixels: np.ndarray, heat: np.ndarray, threshold: float) -> np.ndarray:
    """Tint a view [S, S, C] red where it nears the `threshold`. Far above it, only the oddest places show."""
    colors = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1]
    full = max(1.25 * threshold, float(heat.max()), 1e-9)
    opacity = _MOST_OPACITY * np.interp(heat, [0.6 * full, full], [0, 1])[..., None]
    return (colors * (1 - opacity) + opacity * _RED).round().astype(np.uint8)
