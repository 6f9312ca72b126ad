"""Measure how well `audit` finds wrong labels, and what its suggestions are worth.

    python scripts/audit_accuracy.py FOLDER [--image-size 56]

FOLDER holds `train` and `val`, each with class folders. 5% of the labels are changed at random, in three draws. Then
1-NN is scored on `val`, with the first 25 suggestions among the training images, and with 25 random ones.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from dinov2_win import api

WEIGHTS = "dinov2_vits14"
CHANGED_SHARE = 0.05
LABELS = 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--image-size", type=int, default=56)
    args = parser.parse_args()
    embedded = api.embed(WEIGHTS, args.folder, image_size=args.image_size)
    paths = np.array([(args.folder / name).resolve().as_posix() for name in embedded.files])
    splits, classes = np.array([name.split("/")[:2] for name in embedded.files]).T
    names, truth = np.unique(classes, return_inverse=True)

    def audit(labels: np.ndarray) -> dict[str, list[dict[str, str]]]:
        with tempfile.TemporaryDirectory() as scratch:
            with Path(scratch, "labels.csv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("file", "label", "split"), *zip(paths, labels, splits)])
            return api.audit(file.name, output_dir=Path(scratch, "audit"), weights=WEIGHTS, image_size=args.image_size)

    results = []
    for rng in map(np.random.default_rng, range(3)):
        is_changed = rng.permutation(len(paths)) < CHANGED_SHARE * len(paths)
        found = audit(names[(truth + is_changed * rng.integers(1, len(names), len(paths))) % len(names)])
        suspects = [row["path"] for row in found["suspect_labels"]]
        auroc = roc_auc_score(np.isin(suspects, paths[is_changed]), -np.arange(len(suspects)))
        results.append(f"Suspect labels: AUROC {100 * auroc:.1f}")
    results.append(f"The first pair: {found['duplicates'][0]}")

    features = embedded.features / np.linalg.norm(embedded.features, axis=1, keepdims=True)
    is_val = splits == "val"

    def accuracy(labeled: np.ndarray) -> float:
        return 100 * np.mean(truth[labeled][(features[is_val] @ features[labeled].T).argmax(1)] == truth[is_val])

    suggested = [row["path"] for row in audit(np.full(len(paths), ""))["label_next"][:LABELS]]
    rng = np.random.default_rng(0)
    by_chance = [accuracy(rng.choice(np.flatnonzero(~is_val), LABELS, replace=False)) for _ in range(100)]
    results.append(f"{LABELS} suggested labels: {accuracy(np.flatnonzero(np.isin(paths, suggested))):.1f}")
    results.append(f"{LABELS} random ones: {np.mean(by_chance):.1f} ± {np.std(by_chance):.1f}")
    print("\n".join(results))


if __name__ == "__main__":
    main()
