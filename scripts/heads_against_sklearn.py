"""Compare `fit`'s heads for tags and for a number with scikit-learn's, on the same features and the same split.

    python scripts/heads_against_sklearn.py FOLDER

FOLDER holds `dataset.csv` and the whole leaves of github.com/esgario/lara2018.
"""

import argparse
import csv
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import average_precision_score, r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dinov2_win import api

STRESSES = ["miner", "rust", "phoma", "cercospora"]
WEIGHTS = "dinov2_vits14"
SIZE = 56


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    embedded = api.embed(WEIGHTS, folder, patches=True, image_size=SIZE, overrides={"evaluation.squeeze": True})
    assert embedded.patches is not None, "They were asked for."
    pooled = np.concatenate([embedded.features, embedded.patches.mean((1, 2))], axis=1)
    features_of = {Path(name).name: row for name, row in zip(embedded.files, pooled, strict=True)}

    def fit(**options: Any) -> tuple[dict[str, Any], np.ndarray, list[str], np.ndarray]:
        """Return our results, and each labeled image's features, label, and whether it is learned from."""
        with tempfile.TemporaryDirectory() as scratch:
            results = api.fit(folder, weights=WEIGHTS, image_size=SIZE, output_dir=scratch, **options)
            rows = list(csv.DictReader(Path(scratch, "manifest.csv").read_text("utf-8-sig").splitlines()))
        rows = [row for row in rows if row["label"] and not row["left_out"]]
        features = np.array([features_of[Path(row["file"]).name] for row in rows])
        return results, features, [row["label"] for row in rows], np.array([row["split"] == "train" for row in rows])

    tagged, features, labels, is_train = fit(label_column=STRESSES)
    precisions = []
    for has_it in np.array([[stress in label.split("|") for label in labels] for stress in STRESSES]):
        grid = {"logisticregression__C": np.logspace(-4, 2, 7)}
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        search = GridSearchCV(model, grid, scoring="neg_log_loss").fit(features[is_train], has_it[is_train])
        precisions.append(average_precision_score(has_it[~is_train], search.decision_function(features[~is_train])))

    graded, features, labels, is_train = fit(label_column="severity", task="regress")
    numbers = np.array(labels, float)
    print(f"mAP: ours {tagged['map']:.2f}, scikit-learn's {100 * np.mean(precisions):.2f}")
    print(f"R²: ours {graded['r2']:.4f}")
    for title, scalers in {"as they are": [], "each standardized": [StandardScaler()]}.items():
        ridge = make_pipeline(*scalers, RidgeCV(np.logspace(-1, 5, 13))).fit(features[is_train], numbers[is_train])
        r2 = r2_score(numbers[~is_train], ridge.predict(features[~is_train]))
        print(f"R²: scikit-learn's {r2:.4f}, with the features {title}")


if __name__ == "__main__":
    main()
