"""Project the kernel time of a plain fine-tuning step over transformers' ViT-B, on 64 images of 224 pixels.

    tests/cardsim/cardsim --dry --cards 4090 python scripts/fine_tuning_speed.py

`profile_step.py supervised` projects ours.
"""

import importlib

import torch
import torch.nn.functional as F
from transformers import Dinov2Config, Dinov2ForImageClassification

IMAGES = 64
WARM_UP_STEPS = 2


def main() -> None:
    cardsim = importlib.import_module("cardsim")
    model: torch.nn.Module = Dinov2ForImageClassification(Dinov2Config())
    model.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    images = torch.zeros(IMAGES, 3, 224, 224, device="cuda")
    labels = torch.zeros(IMAGES, dtype=torch.int64, device="cuda")
    for _ in range(WARM_UP_STEPS + 1):
        before = cardsim.counters().busy_seconds
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(images).logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"{1000 * (cardsim.counters().busy_seconds - before):.1f} ms")


if __name__ == "__main__":
    main()
