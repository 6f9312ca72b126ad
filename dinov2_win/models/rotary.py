"""Rotary positions (Su et al., 2021) on a grid: queries and keys are turned by angles that depend on their patch.

The product of a query and a key then depends only on how far apart their patches are.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from dinov2_win.models.architecture import Architecture


def periods(head_dim: int, base: float) -> np.ndarray:
    """Return the lengths [head_dim / 4] over which the channels make a full turn. An image's side is 2 long."""
    return base ** (4 * np.arange(head_dim // 4) / head_dim)


@functools.lru_cache(maxsize=8)
def rotation_tables(arch: Architecture, rows: int, columns: int, rescalings: tuple[float, ...]) -> np.ndarray:
    """Return cosines and sines [rescalings, tokens, 2, head_dim / 2], with the coordinates times each factor.

    They are no weights, so nothing casts, averages or stores them, and an ONNX file holds them as constants.
    """
    assert arch.rope_base, "Other models have a learned table."
    centers = [(2 * np.arange(side) + 1) / side - 1 for side in (rows, columns)]
    coordinates = np.stack(np.meshgrid(*centers, indexing="ij"), axis=-1).reshape(-1, 2, 1)  # y, and then x
    of_patches = (2 * np.pi * coordinates / periods(arch.head_dim, arch.rope_base)).reshape(rows * columns, -1)
    of_others = np.zeros((1 + arch.num_register_tokens, of_patches.shape[1]))  # which do not turn
    angles = (np.array(rescalings)[:, None, None] * np.concatenate([of_others, of_patches])).astype(np.float32)
    return np.stack([np.cos(angles), np.sin(angles)], axis=2)


def rotate(qkv: Tensor, rotation: Tensor) -> Tensor:
    """Turn the queries and keys of [..., tokens, 3, heads, head_dim]. Channel c pairs with channel c + head_dim / 2."""
    cos, sin = rotation[:, :, None, None].unbind(1)  # [tokens, 1, 1, head_dim / 2]
    queries_and_keys, values = qkv.split([2, 1], dim=-3)
    u, v = queries_and_keys.chunk(2, dim=-1)
    turned = torch.cat([u * cos - v * sin, v * cos + u * sin], dim=-1)
    return torch.cat([turned, values], dim=-3)
