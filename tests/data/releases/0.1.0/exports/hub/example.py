"""Loads the backbone in this folder. It takes normalised images: see backbone.json."""

from pathlib import Path

import torch

import dinov2_win

folder = Path(__file__).resolve().parent
# A plain state dict with the released models' names: the original's ViT loads it too.
model = dinov2_win.load_backbone(folder / "backbone.pth")

images = torch.randn(1, 3, 16, 16)
with torch.no_grad():
    features = model(images)
print(features.shape)
