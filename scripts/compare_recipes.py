"""Train several recipes on the same labeled folders, and compare their k-NN scores, with paired 95% intervals.

    python scripts/compare_recipes.py --data TRAIN --val-data VAL --common "--init dinov2_vits14 --steps 300"
        --recipe usual "--config finetune.yaml" --recipe overhead "--config finetune.yaml augment.preset=overhead"

Each recipe is compared with the first, on the same validation images. Finished runs are used again, and interrupted
ones resume. The intervals leave out the luck of training: to see that, list one recipe twice, once with train.seed=1.
"""

import argparse
import csv
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

from dinov2_win.evaluation.intervals import accuracy_interval, gain_interval

ROW = "{:<20}{:>8}  {:<16}{:>8}  {}"


def run_command(name: str, *arguments: object) -> None:
    """Run a command of dinov2_win, and stop if it fails. Its output goes to stderr, apart from the table."""
    subprocess.run([sys.executable, "-m", f"dinov2_win.{name}", *map(str, arguments)], stdout=sys.stderr, check=True)


def knn_is_correct(run: Path, args: argparse.Namespace) -> np.ndarray:
    """Return whether k-NN labels each validation image correctly."""
    size = ["--image-size", args.image_size] if args.image_size else []
    data = ["--train-data", args.data, "--val-data", args.val_data]
    run_command("evaluate", "knn", "--weights", run, *data, "--output-dir", run / "knn", *size)
    with (run / "knn" / "predictions_knn.csv").open(encoding="utf-8-sig", newline="") as file:
        return np.array([row["label"] == row["true_label"] for row in csv.DictReader(file)])


def main() -> None:
    """Train and score each recipe, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the training images, in a folder for each class")
    add("--val-data", type=Path, required=True, help="the images to score, likewise")
    add("--recipe", nargs=2, action="append", required=True, metavar=("NAME", "ARGUMENTS"), help="for `train`")
    add("--common", default="", metavar="ARGUMENTS", help="what all recipes share")
    add("--image-size", type=int, help="the side at which all are scored (default: each at its own)")
    add("--work", type=Path, default=Path("runs", "recipes"), help="the folder for the runs")
    args = parser.parse_args()

    results = {}
    for name, arguments in args.recipe:
        run = args.work / name
        settings = shlex.split(f"{args.common} {arguments}".replace("\\", "/"))
        run_command("train", "--data", args.data, "--val-data", args.val_data, "--output-dir", run, *settings)
        results[name] = knn_is_correct(run, args)

    first = next(iter(results.values()))
    print(ROW.format("Recipe", "k-NN", "95% interval", "Gain", f"Paired 95% interval, on {len(first)} images"))
    for name, correct in results.items():
        gain = f"{100 * (correct.mean() - first.mean()):+.2f}"
        comparison = ("", "") if correct is first else (gain, str(gain_interval(correct, first)))
        print(ROW.format(name, f"{100 * correct.mean():.2f}", str(accuracy_interval(correct)), *comparison))


if __name__ == "__main__":
    main()
