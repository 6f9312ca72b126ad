"""Fine-tune the released ViT-S on two cards in fp16 and on the CPU in fp32, and compare the losses step by step.

Without two real cards, simulated ones are used. Exits with 1 if a run fails, the simulator has a finding, or a loss
differs by more than 1/128.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from dinov2_win.system import gpus

SIMULATOR = Path(__file__).resolve().parent.parent / "tests" / "cardsim" / "cardsim"
LOSSES = ("dino_global_crops_loss", "dino_local_crops_loss", "ibot_loss", "koleo_loss", "total_loss")
TOLERANCE = 2**-7


def train(prefix: list[str], folder: Path, args: argparse.Namespace, *settings: str) -> dict[str, np.ndarray]:
    """Return each loss at each step. Both runs take the same two micro-batches in a step."""
    command = [
        *(sys.executable, "-m", "dinov2_win.train", "--config", "finetune.yaml", "--init", "dinov2_vits14"),
        *("--data", str(args.data), "--steps", str(args.steps), "--output-dir", str(folder)),
        "crops.global_crops_size=56",
        "crops.local_crops_size=42",
        f"train.batch_size_per_gpu={args.batch_size}",
        f"train.global_batch_size={2 * args.batch_size}",
        "train.log_every=1",
        "evaluation.knn_every=0",
    ]
    done = subprocess.run([*prefix, *command, *settings], env=os.environ | {"CARDSIM_PYTHON": sys.executable})
    if done.returncode:
        sys.exit(f"The run in {folder} ended with exit code {done.returncode}.")
    rows = [json.loads(line) for line in (folder / "training_metrics.json").read_text().splitlines()]
    return {name: np.array([row[name] for row in rows if name in row], dtype=float) for name in LOSSES}


def compare(on_cards: dict[str, np.ndarray], on_cpu: dict[str, np.ndarray]) -> bool:
    """Print each loss's largest difference beside its movement during the run, and return whether all are small."""
    holds = True
    print(f"{'loss':24}{'CPU, first':>12}{'CPU, last':>12}{'difference':>12}{'at step':>9}{'of the limit':>14}")
    for name, expected in on_cpu.items():
        differences = np.abs(on_cards[name] - expected)
        limits = TOLERANCE * np.maximum(1, np.abs(expected))  # absolute below 1, as the KoLeo loss may cross 0
        share = (differences / limits).max()
        print(
            f"{name:24}{expected[0]:12.4f}{expected[-1]:12.4f}"
            f"{differences.max():12.4f}{differences.argmax() + 1:9}{share:14.0%}"
        )
        holds &= bool(share <= 1)
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of images, such as EuroSAT's")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=32, help="images for each card (default: the preset's 32)")
    parser.add_argument("--output-dir", type=Path, help="keep both runs here (default: a temporary folder)")
    args = parser.parse_args()

    real = gpus.visible_gpu_count() >= 2
    prefix = [] if real else [str(SIMULATOR)]
    with tempfile.TemporaryDirectory() as scratch:
        work = args.output_dir or Path(scratch)
        on_cards = train(prefix, work / "cards", args, "--device=cuda", "--nproc=2")
        on_cpu = train([], work / "cpu", args, "--device=cpu", "train.precision=fp32")
    holds = compare(on_cards, on_cpu)
    verdict = "follow" if holds else "DO NOT follow"
    print(f"On two {'real' if real else 'simulated'} cards in fp16, the losses {verdict} the CPU's in fp32.")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
