"""A frozen backbone on one device: what describes an image, and computing that for a batch."""

import enum
import functools
import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dinov2_win.data.transforms.augment import normalize
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.kernels import optimize
from dinov2_win.models.architecture import Architecture
from dinov2_win.models.vit import VisionTransformer
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.system.transfer import start_download, upload_beside_kernels

log = logging.getLogger(__name__)

PROBE_BLOCKS = 4  # The linear probe sees the class tokens of up to this many last blocks.
_CPU_TOKENS = 1024  # in one pass, so that its activations stay in the processor's cache


class FeatureKind(enum.StrEnum):
    """What describes an image. Stored classifiers have these values."""

    CLASS_TOKEN = "class_token"  # [D]
    PROBE = "probe"  # the class tokens of the last blocks, earliest first, and the last block's mean patch token
    POOLED = "pooled"  # [2D]: the class token, and the mean patch token
    TOKENS = "tokens"  # [1 + patches, D]: the class token, and the patch tokens row by row

    def shape(self, arch: Architecture, image_size: int) -> tuple[int, ...]:
        """Return the shape of one image's features."""
        return {
            FeatureKind.CLASS_TOKEN: (arch.embed_dim,),
            FeatureKind.PROBE: ((min(PROBE_BLOCKS, arch.depth) + 1) * arch.embed_dim,),
            FeatureKind.POOLED: (2 * arch.embed_dim,),
            FeatureKind.TOKENS: (1 + (image_size // arch.patch_size) ** 2, arch.embed_dim),
        }[self]

    def of(self, model: VisionTransformer, images: Tensor) -> Tensor:
        """Return the features of normalized `images`."""
        if self is FeatureKind.CLASS_TOKEN:
            no_patches = images.new_zeros(0, dtype=torch.int64)
            return model.transform_and_select(model.prepare_crops([images], None), None, no_patches)
        layers = model.last_layers(images, PROBE_BLOCKS if self is FeatureKind.PROBE else 1)  # each [B, tokens, D]
        patches = layers[-1][:, model.first_patch :]
        if self is FeatureKind.TOKENS:
            return torch.cat([layers[-1][:, :1], patches], dim=1)
        return torch.cat([*(tokens[:, 0] for tokens in layers[:-1]), pooled(layers[-1], model.first_patch)], dim=1)


def pooled(tokens: Tensor, first_patch: int) -> Tensor:
    """Join the class token of each sequence [B, N, D] with its mean patch token."""
    return torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(1)], dim=1)


class FrozenModel:
    """Computes features in `dtype`, and returns them in fp32. The weights reach the device when they are needed."""

    def __init__(self, backbone: BackboneWeights, device: torch.device, dtype: torch.dtype) -> None:
        self._backbone = backbone
        self._device = device
        self._dtype = dtype
        self._fast_models: dict[torch.dtype, VisionTransformer] = {}
        self._images_that_fit: int | None = None  # in one forward pass, once the card has run out of memory

    @functools.cached_property
    def plain(self) -> VisionTransformer:
        """The model without fast paths, of which every method works."""
        return self._backbone.build(self._device, self._dtype).requires_grad_(False)

    def encode(self, images: Tensor, kind: FeatureKind) -> Tensor:
        """Return the features of normalized `images`, on the device."""
        return self.start(images, kind, to_host=False)()

    def start(self, images: Tensor, kind: FeatureKind, to_host: bool) -> Callable[[], Tensor]:
        """Queue that work, and return a function that waits for the features, but not for whatever is queued later.

        A batch that overflows half precision is computed again in fp32.
        """
        features = self._run_in_parts(images, kind, self._dtype)
        overflow = start_download((~features.isfinite()).any())
        download = start_download(features) if to_host else lambda: features

        def finish() -> Tensor:
            if self._dtype == torch.float32 or not overflow():
                return download()
            if torch.float32 not in self._fast_models:
                log.info("Some features are not finite in half precision, so their batches are computed in fp32.")
            exact = self._run_in_parts(images, kind, torch.float32)
            return exact.cpu() if to_host else exact

        return finish

    @torch.no_grad()
    def _run_in_parts(self, images: Tensor, kind: FeatureKind, dtype: torch.dtype) -> Tensor:
        """Take as many of `images` at a time as a card has room for, or as suit a CPU."""
        model = self._fast_model(dtype)
        if images.is_cpu:
            patches = images[0, 0].numel() // model.arch.patch_size**2
            self._images_that_fit = max(_CPU_TOKENS // patches, 1)
        while True:
            parts = images.split(self._images_that_fit or len(images))
            try:
                return torch.cat([kind.of(model, part.to(dtype)) for part in parts]).float()
            except torch.OutOfMemoryError:
                if len(parts[0]) == 1:
                    raise
            self._images_that_fit = len(parts[0]) // 2
            log.info("The card is short of memory. Going on with %d images at a time.", self._images_that_fit)

    def _fast_model(self, dtype: torch.dtype) -> VisionTransformer:
        if dtype not in self._fast_models:
            model = self._backbone.build(self._device, dtype).requires_grad_(False)
            optimize(model, self._device.type, dtype=dtype)
            self._fast_models[dtype] = model
        return self._fast_models[dtype]


def as_input(pixels: np.ndarray, preprocessing: Preprocessing, device: torch.device) -> Tensor:
    """Convert uint8 pixels [B, H, W, C] to normalized images [B, C, H, W] on `device`."""
    images = upload_beside_kernels(pixels, device).permute(0, 3, 1, 2)
    return normalize(images, 255 * np.array(preprocessing.mean), 255 * np.array(preprocessing.std), torch.float32)
