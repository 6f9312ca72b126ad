"""Loads the backbone in this folder. It takes normalised images: see preprocessor_config.json."""

from pathlib import Path

import torch
from transformers import AutoModel

folder = Path(__file__).resolve().parent
model = AutoModel.from_pretrained(folder).eval()

images = torch.randn(1, 3, 16, 16)
with torch.no_grad():
    features = model(pixel_values=images).pooler_output
print(features.shape)
