"""What a backbone makes of an image's patches: their principal components, and the class token's attention."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dinov2_win.data.preprocessing import resize
from dinov2_win.evaluation.features import FeatureExtractor, as_input
from dinov2_win.system import waiting
from dinov2_win.visualization.image_grids import to_image

_HEAT = np.array([[0, 0, 4], [87, 16, 110], [188, 55, 84], [249, 142, 9], [252, 255, 164]])  # from cold to hot


def fitted(pixels: np.ndarray, size: int, patch: int) -> np.ndarray:
    """The whole image in whole patches, with about the area of a square of `size` and no side over twice that."""
    height, width = pixels.shape[:2]
    scale = min(size / math.sqrt(height * width), 2 * size / max(height, width))
    return resize(pixels, (max(1, round(width * scale / patch)) * patch, max(1, round(height * scale / patch)) * patch))


def principal_components(extractor: FeatureExtractor, images: Sequence[np.ndarray]) -> list[Image.Image]:
    """The first three as colours, over all images together: like parts get like colours."""
    grids = [extractor.model.patch_features(_input(extractor, pixels))[0].float().cpu() for pixels in images]
    features = torch.cat([grid.flatten(0, 1) for grid in grids]).nan_to_num().double()
    features -= features.mean(0)
    axes = torch.linalg.eigh(features.T @ features).eigenvectors[:, [-1, -2, -3]]
    scores = features @ axes
    scores *= scores.pow(3).sum(0).sign()  # an axis has no sign of its own, and colours should not flip at random
    low, high = scores.quantile(0.01, dim=0), scores.quantile(0.99, dim=0)
    colors = ((scores - low) / (high - low).clamp(min=1e-12)).clamp(0, 1) * 255
    parts = colors.split([grid.shape[0] * grid.shape[1] for grid in grids])
    return [_enlarged(part.unflatten(0, grid.shape[:2]).numpy(), x) for part, grid, x in zip(parts, grids, images)]


def attention_maps(extractor: FeatureExtractor, pixels: np.ndarray) -> list[Image.Image]:
    """The mean over the last block's heads, then each head."""
    heads = extractor.model.class_attention(_input(extractor, pixels))[0].float().cpu().nan_to_num()
    maps = torch.cat([heads.mean(0, keepdim=True), heads])
    maps -= maps.amin(1, keepdim=True)
    heat = (maps / maps.quantile(0.99, dim=1, keepdim=True).clamp(min=1e-12)).numpy()
    colors = np.stack([np.interp(heat, np.linspace(0, 1, len(_HEAT)), channel) for channel in _HEAT.T], axis=-1)
    return [_enlarged(x.reshape(len(pixels) // extractor.model.arch.patch_size, -1, 3), pixels) for x in colors]


def _input(extractor: FeatureExtractor, pixels: np.ndarray) -> Tensor:
    waiting.heartbeat()
    return as_input(pixels[None], extractor.preprocessing, extractor.dist_ctx.device).to(extractor.resources.dtype)


def _enlarged(colors: np.ndarray, like: np.ndarray) -> Image.Image:
    return to_image(colors.astype(np.uint8)).resize((like.shape[1], like.shape[0]), Image.Resampling.NEAREST)
