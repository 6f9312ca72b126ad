"""DINOv2 training for Windows, Linux, one GPU or many.

The Python API is `dinov2_win.api`, and the functions here, which import torch only when they are called.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from dinov2_win.inference.loaded_model import Model
    from dinov2_win.models.vit import VisionTransformer

__version__ = "0.1.0"
__all__ = ["init_distributed", "load_backbone", "load_model"]


def init_distributed(
    rank: int | None = None, world_size: int | None = None, *, url: str | None = None, backend: str = "auto"
) -> torch.device:
    """Create a default process group on which DDP and FSDP2 work, and return this rank's device.

    Without arguments, join the job that torchrun or srun started. Otherwise every process passes its `rank`, the
    `world_size` and the same `url`: `host:port` of rank 0, or a file that all can reach.
    `backend` is `auto`, `nccl`, `shm` or `gloo`.

    Like torchrun, this sets RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
    """
    from dinov2_win.distributed.connect import init_default_group

    return init_default_group(rank, world_size, url, backend)


def load_backbone(weights: str | os.PathLike[str]) -> VisionTransformer:
    """Load a run folder, checkpoint, weights file or model name as a ViT on the CPU, in evaluation mode.

    `model(images)` maps normalized images [B, C, H, W] to class tokens [B, D];
    `model.patch_features(images)` gives [B, H / patch, W / patch, D].
    `model.preprocess(image)` makes such an image [C, H, W] of a file, a Pillow image or an array, or a batch of a list.
    """
    from dinov2_win.data.transforms.preprocessing import Preprocessor
    from dinov2_win.storage.reading import read_weights

    backbone = read_weights(os.fspath(weights))
    model = backbone.build()
    model.preprocess = Preprocessor(backbone.preprocessing)
    return model


def load_model(model: str | os.PathLike[str], device: str | torch.device | None = None) -> Model:
    """Load the model that `fit` or `evaluate` has left in a folder, on a GPU if there is one.

    `model.predict(images)` takes files, Pillow images or arrays, and returns a list of `Prediction`s.
    """
    from dinov2_win.inference.loaded_model import Model

    return Model(model, device)
