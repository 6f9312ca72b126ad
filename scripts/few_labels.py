"""Compare `fit`'s frozen head on several backbones, with 5 and with 20 labels for each class.

    python scripts/few_labels.py FOLDER WEIGHTS [WEIGHTS ...]

FOLDER holds `train` and `val`, each with class folders. All backbones get the same draws of labels. Each takes the size
that does best on the pool's training images that a draw has left, so the validation images choose nothing.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from dinov2_win.config.schema import Data
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation.features import FeatureExtractor, Resources
from dinov2_win.evaluation.fitting.linear import Examples, LinearModel, choose_regularization
from dinov2_win.evaluation.fitting.objectives import OneClass
from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.evaluation.labeled import LabeledDataset, LabeledFeatures
from dinov2_win.storage.reading import read_weights
from dinov2_win.system import hardware

SIZES = (56, 112, 224)
LABELS_PER_CLASS = (5, 20)
POOL_PER_CLASS = 40
MOST_SCORED_IMAGES = 600
DRAWS = 10


def draw(targets: np.ndarray, per_class: int, seed: int) -> np.ndarray:
    """Return the positions of so many images of each class."""
    order = np.random.default_rng(seed).permutation(len(targets))
    return np.sort(np.concatenate([order[targets[order] == label][:per_class] for label in np.unique(targets)]))


def accuracies(pool: LabeledFeatures, val: LabeledFeatures, per_class: int, seed: int) -> tuple[float, float]:
    """Return one draw's top-1 on the rest of the pool, and on the validation images."""
    rows = draw(pool.targets.numpy(), per_class, seed)
    examples = Examples(pool.values[rows], pool.targets[rows], pool.targets[rows].numpy(), rows)
    objective = OneClass(pool.dataset.classes)
    C = choose_regularization(examples, objective).C
    layer = LinearModel(examples.features, examples.targets, objective).fit(C)
    on_pool, on_val = ((F.linear(own.values, *layer).argmax(1) == own.targets).numpy() for own in (pool, val))
    return 100 * np.delete(on_pool, rows).mean(), 100 * on_val.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("weights", nargs="+")
    parser.add_argument("--precision", choices=hardware.DTYPES, default="fp32")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    train, val = (LabeledDataset.of(open_dataset(str(args.folder / split))) for split in ("train", "val"))
    pool = train.only(draw(train.labels[:, 0], POOL_PER_CLASS, seed=0))
    val = val.only(np.sort(np.random.default_rng(0).permutation(val.indices)[:MOST_SCORED_IMAGES]))
    resources = Resources(hardware.DTYPES[args.precision], caches_features=True)

    for name in args.weights:
        scores = np.zeros((len(LABELS_PER_CLASS), len(SIZES), DRAWS, 2))
        for column, size in enumerate(SIZES):
            backbone = read_weights(name).with_eval_size(size)
            whole = dataclasses.replace(backbone.preprocessing, squeezes=True)
            backbone = dataclasses.replace(backbone, preprocessing=whole)
            extractor = FeatureExtractor(DistContext(), backbone, resources, Data())
            features = [own.features(extractor, FeatureKind.POOLED) for own in (pool, val)]
            for row, per_class in enumerate(LABELS_PER_CLASS):
                scores[row, column] = [accuracies(features[0], features[1], per_class, seed) for seed in range(DRAWS)]
        for per_class, by_size in zip(LABELS_PER_CLASS, scores, strict=True):
            best = by_size[:, :, 0].mean(1).argmax()
            top1 = by_size[best, :, 1]
            print(f"{name}, {per_class} labels, {SIZES[best]} pixels: {top1.mean():.1f} ± {top1.std(ddof=1):.1f}")


if __name__ == "__main__":
    main()
