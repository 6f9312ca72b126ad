"""Measure the accuracy figures of docs/performance.md on Fashion-MNIST, through the commands that users run.

Needs the dataset's four .gz files (on Debian: apt install dataset-fashion-mnist). Exits with 1 if a target is missed.
"""

import argparse
import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    """Return the bytes that follow the header of a gzipped IDX file."""
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def write_class_folders(source: Path, work: Path, split: str, count: int) -> Path:
    """Write the first `count` images of a split as PNG files, in a folder for each class."""
    images = read_idx(source / f"{split}-images-idx3-ubyte.gz", header_bytes=16).reshape(-1, 28, 28)
    labels = read_idx(source / f"{split}-labels-idx1-ubyte.gz", header_bytes=8)
    folder = work / f"{split}-{count}"
    for index, pixels in enumerate(images[:count]):
        path = folder / str(labels[index]) / f"{index:05d}.png"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    return folder


def run_command(name: str, *arguments: object) -> None:
    """Run a command of dinov2_win, and stop if it fails."""
    subprocess.run([sys.executable, "-m", f"dinov2_win.{name}", *map(str, arguments)], check=True)


def train_and_score(source: Path, work: Path, name: str, *arguments: object) -> float:
    """Train a run called `name`, and return its last k-NN accuracy."""
    train = write_class_folders(source, work, "train", count=20_000)
    val = write_class_folders(source, work, "t10k", count=5000)
    run_command("train", "--data", train, "--val-data", val, "--output-dir", work / name, *arguments)

    rows = [json.loads(line) for line in (work / name / "training_metrics.json").read_text().splitlines()]
    scores = [row["knn_top1"] for row in rows if "knn_top1" in row]
    print(f"{name}: k-NN from {scores[0]:.2f} to {scores[-1]:.2f}")
    return scores[-1]


def check_scratch(source: Path, work: Path) -> bool:
    """Train a small model from scratch on two ranks."""
    config = ROOT / "tests" / "fixtures" / "fashion_mnist.yaml"
    settings = ("train.batch_size_per_gpu=32", "evaluation.knn_every=200")
    return train_and_score(source, work, "scratch", "--config", config, "--nproc", 2, *settings) >= 75.5


def check_finetune(source: Path, work: Path) -> bool:
    """Continue training the released ViT-S/14."""
    recipe = ("--config", "finetune.yaml", "--init", "dinov2_vits14", "--steps", 300, "--nproc", 1)
    settings = ("crops.global_crops_size=56", "crops.local_crops_size=42", "train.global_batch_size=32")
    return train_and_score(source, work, "finetune", *recipe, *settings, "evaluation.knn_every=300") >= 86


def check_released(source: Path, work: Path) -> bool:
    """Score the released ViT-S/14 by each protocol, and compare logistic regression with scikit-learn's."""
    from sklearn.linear_model import LogisticRegression

    train = write_class_folders(source, work, "train", count=1000)
    val = write_class_folders(source, work, "t10k", count=500)
    weights = ("--weights", "facebook/dinov2-small")

    def evaluate(protocol: str, *options: str) -> dict[str, float]:
        data = ("--train-data", train, "--val-data", val)
        run_command("evaluate", protocol, *weights, *data, "--output-dir", work / "released", *options)
        return json.loads((work / "released" / "results.json").read_text())

    def embed(folder: Path) -> tuple[np.ndarray, list[str]]:
        """Return the features that logistic regression sees, and their labels."""
        output = work / "features.npz"
        run_command("embed", *weights, "--data", folder, "--output", output, "evaluation.crop_fraction=1")
        with np.load(output) as arrays:
            labels = [name.partition("/")[0] for name in arrays["files"]]
            return arrays["features"].astype(float), labels

    knn = evaluate("knn")["top1"]
    linear = evaluate("linear", "--quick")["top1"]
    logreg_result = evaluate("logreg")
    logreg = logreg_result["top1"]

    train_features, train_labels = embed(train)
    val_features, val_labels = embed(val)
    classifier = LogisticRegression(C=logreg_result["C"], max_iter=5000, tol=1e-7).fit(train_features, train_labels)
    reference = 100 * classifier.score(val_features, val_labels)

    print(f"released: k-NN {knn:.1f}, quick linear {linear:.1f}, logreg {logreg:.1f} (scikit-learn {reference:.1f})")
    return is_within(knn, 85.6, points=0.6) and linear >= 86 and is_within(logreg, reference, points=0.5)


def is_within(accuracy: float, target: float, points: float) -> bool:
    """Compare two percentages. Rounding keeps a difference of exactly `points` from failing."""
    return round(abs(accuracy - target), 6) <= points


def main() -> int:
    """Run one check, and return the exit code."""
    checks = {"scratch": check_scratch, "finetune": check_finetune, "released": check_released}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--work", type=Path, default=ROOT / "runs" / "accuracy")
    args = parser.parse_args()
    met = checks[args.check](args.source, args.work)
    print("The target is met." if met else "The target is missed.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
