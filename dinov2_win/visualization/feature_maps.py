"""What a backbone makes of an image's patches: their principal components, and the class token's attention.

Images arrive here as uint8 pixels [H, W, C] whose sides are whole numbers of patches.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dinov2_win.data.preprocessing import resize
from dinov2_win.evaluation.features import FeatureExtractor, as_input
from dinov2_win.system import waiting
from dinov2_win.visualization.image_grids import enlarge, to_image

# RGB colors at equal distances from cold to hot.
_HEAT_COLORS = np.array([[0, 0, 4], [87, 16, 110], [188, 55, 84], [249, 142, 9], [252, 255, 164]])


def fit_to_patches(pixels: np.ndarray, size: int, patch_size: int) -> np.ndarray:
    """Resize an image to whole patches, with about the area of a square of `size`, and no side over twice `size`."""
    height, width = pixels.shape[:2]
    scale = min(size / math.sqrt(height * width), 2 * size / max(height, width))
    patch_rows = max(1, round(height * scale / patch_size))
    patch_columns = max(1, round(width * scale / patch_size))
    return resize(pixels, (patch_columns * patch_size, patch_rows * patch_size))


def pca_rows(extractor: FeatureExtractor, images: Sequence[np.ndarray]) -> list[list[Image.Image]]:
    """Return two rows of pictures: the images, and their patches colored by their features.

    The colors come from one PCA over all the images, so that similar parts of different images look alike.
    """
    feature_grids = []  # each [rows, columns, D]
    for pixels in images:
        patch_features = extractor.model.patch_features(_as_batch(extractor, pixels))
        feature_grids.append(patch_features[0].float().cpu())

    features_by_image = [grid.flatten(0, 1) for grid in feature_grids]
    colors = _pca_colors(torch.cat(features_by_image))
    colors_by_image = colors.split([len(features) for features in features_by_image])

    originals = [to_image(pixels) for pixels in images]
    colored = [
        _paint_patches(image_colors.numpy(), pixels, extractor.model.arch.patch_size)
        for image_colors, pixels in zip(colors_by_image, images)
    ]
    return [originals, colored]


def attention_row(extractor: FeatureExtractor, pixels: np.ndarray) -> list[Image.Image]:
    """Return the image, then heat maps of the class token's attention in the last block: the mean, and each head."""
    attention = extractor.model.class_attention(_as_batch(extractor, pixels))
    heads = attention[0].float().cpu().nan_to_num()  # [heads, patches]
    maps = torch.cat([heads.mean(0, keepdim=True), heads])

    # Scale each map by a quantile, since a few patches often get far more attention than all the others.
    maps -= maps.amin(1, keepdim=True)
    maps /= maps.quantile(0.99, dim=1, keepdim=True).clamp(min=1e-12)

    patch_size = extractor.model.arch.patch_size
    heat_maps = [_paint_patches(_heat_colors(heat), pixels, patch_size) for heat in maps.numpy()]
    return [to_image(pixels), *heat_maps]


def _pca_colors(features: Tensor) -> Tensor:
    """Map features [N, D] to colors [N, 3] from 0 to 255, which are their first three principal components."""
    features = features.nan_to_num().double()
    features -= features.mean(0)
    eigenvectors = torch.linalg.eigh(features.T @ features).eigenvectors  # in ascending order of variance
    components = features @ eigenvectors[:, [-1, -2, -3]]

    # An eigenvector's sign is arbitrary. Making each component's skew positive keeps colors from flipping at random.
    components *= components.pow(3).sum(0).sign()

    low = components.quantile(0.01, dim=0)
    high = components.quantile(0.99, dim=0)
    fractions = (components - low) / (high - low).clamp(min=1e-12)
    return fractions.clamp(0, 1) * 255


def _heat_colors(heat: np.ndarray) -> np.ndarray:
    """Map values [N] from 0 to 1 to colors [N, 3]. Higher values get the hottest color."""
    stops = np.linspace(0, 1, len(_HEAT_COLORS))
    return np.stack([np.interp(heat, stops, channel) for channel in _HEAT_COLORS.T], axis=-1)


def _paint_patches(colors: np.ndarray, pixels: np.ndarray, patch_size: int) -> Image.Image:
    """Return a picture of the size of `pixels`, in which each patch has its color from `colors` [patches, 3]."""
    patch_rows = pixels.shape[0] // patch_size
    one_pixel_per_patch = colors.reshape(patch_rows, -1, 3).astype(np.uint8)
    return enlarge(to_image(one_pixel_per_patch), patch_size)


def _as_batch(extractor: FeatureExtractor, pixels: np.ndarray) -> Tensor:
    """Convert one image to the model's input [1, C, H, W]."""
    waiting.heartbeat()
    batch = as_input(pixels[None], extractor.preprocessing, extractor.dist_ctx.device)
    return batch.to(extractor.resources.dtype)
