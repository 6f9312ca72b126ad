"""The accuracy figures of docs/performance.md, measured on Fashion-MNIST through the commands that users run.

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


def class_folders(source: Path, work: Path, split: str, count: int) -> Path:
    """The split's first `count` images, as PNG files."""
    folder = work / f"{split}-{count}"
    images, labels = (
        np.frombuffer(gzip.decompress((source / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    for index, (pixels, label) in enumerate(zip(images.reshape(-1, 28, 28)[:count], labels)):
        if not (path := folder / str(label) / f"{index:05d}.png").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    return folder


def command(name: str, *arguments: object) -> None:
    subprocess.run([sys.executable, "-m", f"dinov2_win.{name}", *map(str, arguments)], check=True)


def trained_knn(source: Path, work: Path, name: str, *arguments: object) -> float:
    train, val = class_folders(source, work, "train", 20_000), class_folders(source, work, "t10k", 5000)
    command("train", "--data", train, "--val-data", val, "--output-dir", work / name, *arguments)
    rows = map(json.loads, (work / name / "training_metrics.json").read_text().splitlines())
    first, *_, last = (row["knn_top1"] for row in rows if "knn_top1" in row)
    print(f"{name}: k-NN from {first:.2f} to {last:.2f}")
    return last


def scratch(source: Path, work: Path) -> bool:
    config = ROOT / "tests" / "fixtures" / "fashion_mnist.yaml"
    settings = ("train.batch_size_per_gpu=32", "evaluation.knn_every=200")
    return trained_knn(source, work, "scratch", "--config", config, "--nproc", 2, *settings) >= 75.5


def finetune(source: Path, work: Path) -> bool:
    recipe = ("--config", "finetune.yaml", "--init", "dinov2_vits14", "--steps", 300, "--nproc", 1)
    settings = ("crops.global_crops_size=56", "crops.local_crops_size=42", "evaluation.knn_every=300")
    return trained_knn(source, work, "finetune", *recipe, *settings) >= 86


def released(source: Path, work: Path) -> bool:
    from sklearn.linear_model import LogisticRegression

    train, val = class_folders(source, work, "train", 1000), class_folders(source, work, "t10k", 500)
    weights, results = ("--weights", "facebook/dinov2-small"), {}
    for protocol, *options in (["knn"], ["linear", "--quick"], ["logreg"]):
        data = ("--train-data", train, "--val-data", val)
        command("evaluate", protocol, *weights, *data, "--output-dir", work / "released", *options)
        results[protocol] = json.loads((work / "released" / "results.json").read_text())

    def features(folder: Path) -> tuple[np.ndarray, list[str]]:  # as logistic regression sees them
        command("embed", *weights, "--data", folder, "--output", work / "features.npz", "evaluation.crop_fraction=1")
        with np.load(work / "features.npz") as arrays:
            return arrays["features"].astype(float), [name.partition("/")[0] for name in arrays["files"]]

    strength = results["logreg"]["C"]
    theirs = 100 * LogisticRegression(C=strength, max_iter=5000, tol=1e-7).fit(*features(train)).score(*features(val))
    knn, linear, logreg = (result["top1"] for result in results.values())
    print(f"released: k-NN {knn:.1f}, quick linear {linear:.1f}, logreg {logreg:.1f} (scikit-learn {theirs:.1f})")
    return round(abs(knn - 85.6), 6) <= 0.6 and linear >= 86 and round(abs(logreg - theirs), 6) <= 0.5


def main() -> int:
    checks = {check.__name__: check for check in (scratch, finetune, released)}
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
