"""Compare the segmentation probe on dinov2_vits14, and its metric, with scikit-learn's, on the coffee leaves.

FOLDER holds `images` and `annotations` of github.com/esgario/lara2018, with `train` and `val`, reduced to 448 x 224.
Exits with 1 if the probe is over 2 mIoU behind logistic regression, or if scikit-learn scores its masks differently.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import jaccard_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn import functional as F

from dinov2_win import api, load_backbone

WEIGHTS = "dinov2_vits14"
COLORS = np.array([[0, 0, 0], [0, 176, 0], [255, 0, 0]])  # background, leaf, symptom
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)
PATCH_SIZE = 14


def read_rgb(path: Path) -> np.ndarray:
    """Return an image's pixels [H, W, 3]."""
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))


def read_masks(paths: list[Path]) -> np.ndarray:
    """Return each pixel's class [images, H, W], which is that of the nearest color."""
    return np.stack([np.abs(read_rgb(path)[:, :, None] - COLORS).sum(-1).argmin(-1) for path in paths])


@torch.inference_mode()
def patch_features(paths: list[Path]) -> Tensor:
    """Return features [images, rows, columns, D]. As in the probe, the model sees squares: here each image's halves."""
    model = load_backbone(WEIGHTS)
    features = []
    for path in paths:
        pixels = torch.from_numpy((read_rgb(path).astype(np.float32) / 255 - MEAN) / STD).permute(2, 0, 1)
        left, right = model.patch_features(torch.stack(pixels.chunk(2, dim=2)))
        features.append(torch.cat([left, right], dim=1))
    return torch.stack(features)


def fit_regression(features: Tensor, masks: np.ndarray) -> Pipeline:
    """Fit to convergence. A patch counts for each class by the share of its pixels that the class has."""
    one_hot = F.one_hot(torch.from_numpy(masks)).permute(0, 3, 1, 2).float()
    shares = F.avg_pool2d(one_hot, PATCH_SIZE).permute(0, 2, 3, 1).flatten(0, 2).numpy()  # [patches, classes]
    patches, classes = shares.nonzero()
    regression = make_pipeline(StandardScaler(), LogisticRegression(max_iter=5000))
    rows = features.flatten(0, 2).numpy()[patches]
    return regression.fit(rows, classes, logisticregression__sample_weight=shares[patches, classes])


def predict_masks(regression: Pipeline, features: Tensor) -> np.ndarray:
    """Return each pixel's class [images, H, W], from the patches' logits, resized bilinearly."""
    logits = torch.from_numpy(regression.decision_function(features.flatten(0, 2).numpy()))
    maps = logits.unflatten(0, features.shape[:3]).permute(0, 3, 1, 2)
    return F.interpolate(maps, scale_factor=PATCH_SIZE, mode="bilinear").argmax(1).numpy()


def mean_iou(masks: np.ndarray, predicted: np.ndarray) -> float:
    """Return scikit-learn's mIoU in percent, with the pixels of all images pooled."""
    return 100 * jaccard_score(masks.ravel(), predicted.ravel(), average="macro")


def read_split(folder: Path, split: str) -> tuple[list[Path], np.ndarray]:
    """Return the paths of a split's images, and their masks."""
    images = sorted((folder / "images" / split).iterdir())
    return images, read_masks([folder / "annotations" / split / f"{path.stem}_mask.png" for path in images])


def main() -> int:
    """Print both comparisons, and return the exit code."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    train_images, train_masks = read_split(folder, "train")
    val_images, val_masks = read_split(folder, "val")

    with tempfile.TemporaryDirectory() as scratch:
        probe = api.evaluate("segmentation", weights=WEIGHTS, data=folder, output_dir=Path(scratch, "probe"))
        api.predict(probe["output_dir"], folder / "images" / "val", output=Path(scratch, "masks"))
        probe_masks = read_masks([Path(scratch, "masks", f"{path.stem}.png") for path in val_images])
    rescored = mean_iou(val_masks, probe_masks)

    regression = fit_regression(patch_features(train_images), train_masks)
    reference = mean_iou(val_masks, predict_masks(regression, patch_features(val_images)))

    print(f"The probe: {probe['miou']:.4f} mIoU. Its masks, scored by scikit-learn: {rescored:.4f}.")
    print(f"scikit-learn's logistic regression: {reference:.4f} mIoU.")
    return 0 if probe["miou"] >= reference - 2 and math.isclose(probe["miou"], rescored, abs_tol=1e-4) else 1


if __name__ == "__main__":
    sys.exit(main())
