"""What a backbone makes of an image's patches: their principal components, and the class token's attention.

Images arrive here as uint8 pixels [H, W, C] whose sides are whole numbers of patches.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.transforms.resizing import resize
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.frozen_model import as_input
from dinov2_win.reports import samples
from dinov2_win.reports.image_grids import enlarge, image_grid, to_image
from dinov2_win.system import waiting

PCA_HEADING = "Patch features: like colours mean like features"

_MAX_PCA_SIZE = 336  # in pixels
_COMMON_GRID = (16, 16)
_FULL_COLOR_DEVIATIONS = 2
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
    return _painted_rows(images, _principal_components(extractor, images), extractor.backbone.arch.patch_size)


def pca_picture(
    extractor: FeatureExtractor, dataset: Dataset, indices: np.ndarray, earlier: np.ndarray | None
) -> tuple[Image.Image, np.ndarray] | None:
    """Draw the `pca_rows` of a few of the images `indices`, or return None if none can be read.

    Also return the components. Given those of an `earlier` model, the colors are turned to match its own as well as
    they can. That changes no distance between two colors, so it cannot make the models look more alike than they are.
    """
    size = min(2 * extractor.preprocessing.image_size, _MAX_PCA_SIZE)
    examples = indices[samples.evenly_spaced(len(indices), samples.EXAMPLES)]
    decoded = samples.decode_readable(dataset, examples, extractor.decoding, size)
    patch_size = extractor.backbone.arch.patch_size
    images = [fit_to_patches(pixels, size, patch_size) for pixels in decoded]
    if not images:
        return None

    maps = _principal_components(extractor, images)
    # Both models' maps are brought to one grid, since their patch sizes may differ.
    coarse = torch.cat([F.interpolate(grid.permute(2, 0, 1)[None], _COMMON_GRID, mode="area") for grid in maps])
    components = coarse.movedim(1, 3).reshape(-1, 3)
    if earlier is not None and earlier.shape == components.shape:
        left, _, right = torch.linalg.svd(components.T @ torch.from_numpy(earlier))  # Procrustes' orthogonal problem
        maps = [grid @ left @ right for grid in maps]
    zoom = max(1, 2 * samples.THUMBNAIL_SIZE // size)
    rows = [[enlarge(picture, zoom) for picture in row] for row in _painted_rows(images, maps, patch_size)]
    return image_grid(rows), components.numpy()


def attention_row(extractor: FeatureExtractor, pixels: np.ndarray) -> list[Image.Image]:
    """Return the image, then heat maps of the class token's attention in the last block: the mean, and each head."""
    attention = extractor.model.plain.class_attention(_as_batch(extractor, pixels))
    heads = attention[0].float().cpu().nan_to_num()  # [heads, patches]
    maps = torch.cat([heads.mean(0, keepdim=True), heads])

    # Scale each map by a quantile, since a few patches often get far more attention than all the others.
    maps -= maps.amin(1, keepdim=True)
    maps /= maps.quantile(0.99, dim=1, keepdim=True).clamp(min=1e-12)

    patch_size = extractor.backbone.arch.patch_size
    heat_maps = [_paint_patches(_heat_colors(heat), pixels, patch_size) for heat in maps.numpy()]
    return [to_image(pixels), *heat_maps]


def _principal_components(extractor: FeatureExtractor, images: Sequence[np.ndarray]) -> list[Tensor]:
    """Return [rows, columns, 3] for each image: the first components of all their patches, standardized."""
    grids = [extractor.model.plain.patch_features(_as_batch(extractor, pixels))[0].float().cpu() for pixels in images]
    features = torch.cat([grid.flatten(0, 1) for grid in grids]).nan_to_num().double()
    features -= features.mean(0)
    eigenvectors = torch.linalg.eigh(features.T @ features).eigenvectors  # in ascending order of variance
    components = features @ eigenvectors[:, [-1, -2, -3]]

    # An eigenvector's sign is arbitrary. Making each component's skew positive keeps colors from flipping at random.
    components *= components.pow(3).sum(0).sign() / components.std(0, correction=0).clamp(min=1e-12)
    parts = components.split([grid[..., 0].numel() for grid in grids])
    return [part.view(*grid.shape[:2], 3) for part, grid in zip(parts, grids)]


def _painted_rows(images: Sequence[np.ndarray], maps: Sequence[Tensor], patch_size: int) -> list[list[Image.Image]]:
    colors = [255 * (grid / (2 * _FULL_COLOR_DEVIATIONS) + 0.5).clamp(0, 1).numpy() for grid in maps]
    painted = [_paint_patches(own, pixels, patch_size) for own, pixels in zip(colors, images)]
    return [[to_image(pixels) for pixels in images], painted]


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
