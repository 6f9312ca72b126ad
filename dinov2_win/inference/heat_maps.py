"""Showing where an image is odd."""

import numpy as np

_RED = (230, 30, 20)
_MOST_OPACITY = 0.7


def painted(pixels: np.ndarray, heat: np.ndarray, threshold: float) -> np.ndarray:
    """Tint a view [S, S, C] red: from nothing at three quarters of the `threshold`, to fully at five quarters."""
    colors = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1]
    opacity = _MOST_OPACITY * np.clip(2 * heat / max(threshold, 1e-9) - 1.5, 0, 1)[..., None]
    return (colors * (1 - opacity) + opacity * _RED).round().astype(np.uint8)
