"""Loads the backbone in this folder. It takes normalised images: see config.json."""

from pathlib import Path

import torch
from timm import create_model

folder = Path(__file__).resolve().parent
model = create_model(f"local-dir:{folder}", pretrained=True).eval()

images = torch.randn(1, 3, 16, 16)
with torch.no_grad():
    features = model(images)
print(features.shape)
