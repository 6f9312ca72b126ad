"""Anomalies from good images alone: a patch is as odd as it is far from every good one (Damm et al., 2025)."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.manifest.manifest import Manifest, numbered
from dinov2_win.data.manifest.targets import ANOMALY
from dinov2_win.errors import UserError
from dinov2_win.evaluation.answers import Answers
from dinov2_win.evaluation.features import FeatureExtractor, Features
from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.evaluation.labeled import LabeledDataset
from dinov2_win.evaluation.neighbors import Bank, neighbors
from dinov2_win.evaluation.scored_data import ScoredSets
from dinov2_win.evaluation.tasks import Scored, Task, open_parts
from dinov2_win.evaluation.value_scores import Detection
from dinov2_win.system import waiting

NAMES = ["good", "anomaly"]
SCORE_COLUMN = "anomaly_score"

_ODDEST_SHARE = 0.01  # of an image's patches, whose mean is its score
_MOST_CANDIDATES = 1 << 18  # patches, which are a random share of each image's
_LARGEST_BANK = 1 << 15
_LANES = 256
_THRESHOLD_QUANTILE = 0.95
_THRESHOLD_FILES = 200
_BLUR_PIXELS = 4
_KEPT_BYTES = 1 << 30  # of a part's tokens, so that they need not be computed again


@dataclass(frozen=True)
class AnomalyDetector:
    """Patches of good images, and the score above which an image raises the alarm. These names are stored."""

    name: ClassVar[str] = "anomaly"
    kind: ClassVar[FeatureKind] = FeatureKind.TOKENS

    bank: Tensor  # [patches, D], each of unit length
    threshold: float

    def outputs(self, values: Tensor) -> Tensor:
        cosines = F.normalize(values[:, 1:], dim=2) @ self.bank.T
        return _of_images(1 - cosines.amax(2))[:, None]

    def patch_scores(self, values: Tensor, device: torch.device) -> Tensor:
        """Map tokens to scores [images, patches], without ever holding all their cosines."""
        return _distances(Bank(self.bank, torch.zeros(len(self.bank), dtype=torch.int64)), values, None, device)

    def answers(self, features: Features, names: Sequence[str], device: torch.device) -> Answers:
        return self.answers_to(self.patch_scores(features.values, device))

    def answers_to(self, patch_scores: Tensor) -> Answers:
        """Label the images whose patches have these scores."""
        scores = _of_images(patch_scores).numpy()
        return Answers([NAMES[int(score > self.threshold)] for score in scores], {SCORE_COLUMN: scores})


def heat_map(patch_scores: Tensor, side: int) -> np.ndarray:
    """Return the scores [patches] of one image's view for each of its `side` x `side` pixels."""
    grid = patch_scores.view(1, 1, math.isqrt(len(patch_scores)), -1)
    return ndimage.gaussian_filter(F.interpolate(grid, (side, side), mode="bilinear")[0, 0].numpy(), _BLUR_PIXELS)


@dataclass
class AnomalyTask(Task[LabeledDataset]):
    """All training images are good. The others are good if they have that label, and otherwise anomalies."""

    good_label: str

    @classmethod
    def open(cls, manifest: Manifest, sets: ScoredSets, settings: Data, channels: int) -> "AnomalyTask":
        """Return the task that a manifest holds."""

        def labeled(images: Dataset) -> LabeledDataset:
            if manifest.good_label:
                return LabeledDataset.with_own_labels(images)
            return LabeledDataset(images, [""], np.zeros((len(images), 1), int))

        train, val, tests = open_parts(manifest, sets, settings, channels, labeled)
        if len(np.unique(train.images.groups)) < 2:
            raise UserError("Anomalies need two good images to learn from, of different groups: each tests the other.")
        return cls(train, val, manifest.good_label, tests=tests)

    def score(
        self, head: AnomalyDetector, extractor: FeatureExtractor, part: LabeledDataset, keeps_masks: bool = False
    ) -> Scored:
        chunks = [
            (chunk.indices, head.patch_scores(chunk.values, extractor.dist_ctx.device))
            for chunk in tokens_of(extractor, part.images, part.indices)
        ]
        indices = np.concatenate([own for own, _ in chunks])
        patch_scores = extractor.dist_ctx.broadcast(torch.cat([scores for _, scores in chunks]))
        answers = head.answers_to(patch_scores)
        labels = part.label_texts(indices)
        truth = np.array([[label != self.good_label] for label in labels], float)
        scores = answers.columns[SCORE_COLUMN][:, None]
        is_oddest = _is_oddest(scores[:, 0], _files_of(part.images, indices))
        outcome = Detection(NAMES, indices, part.images.groups[indices], truth, scores, head.threshold, is_oddest)
        return Scored(outcome, answers, [label or NAMES[0] for label in labels], patch_scores=patch_scores)

    def for_predicting(self) -> dict[str, Any]:
        return {"classes": NAMES, "task": ANOMALY}


def tokens_of(extractor: FeatureExtractor, images: Dataset, indices: np.ndarray) -> Iterable[Features]:
    """Return the tokens of some images: all at once, which the extractor then keeps, or if they are many in chunks."""
    nbytes = 4 * len(indices) * extractor.grid**2 * extractor.backbone.arch.embed_dim
    if nbytes < _KEPT_BYTES:
        return [extractor.features(images, indices, FeatureKind.TOKENS)]
    return extractor.chunks(images, indices, FeatureKind.TOKENS)


def good_patches(extractor: FeatureExtractor, good: LabeledDataset) -> Bank:
    """Return patches of the `good` images, each of unit length. Their keys tell their groups apart."""
    rng = np.random.default_rng(0)
    count = min(extractor.grid**2, max(_MOST_CANDIDATES // len(good.indices), 1))
    values, keys = [], []
    for chunk in tokens_of(extractor, good.images, good.indices):
        for index, tokens in zip(chunk.indices, chunk.values, strict=True):
            values.append(F.normalize(tokens[1 + rng.permutation(len(tokens) - 1)[:count]], dim=1))
            keys.append(torch.full((count,), int(good.images.groups[index]) + 1))
    return Bank(torch.cat(values), torch.cat(keys))


def thinned(patches: Bank, device: torch.device) -> Bank:
    """Keep the patches that cover all others best: always the farthest from those so far (Roth et al., 2022).

    So that a matrix product can do the work, the patches lie in lanes, and each round takes one from every lane.
    """
    if len(patches.values) <= _LARGEST_BANK:
        return patches
    order = torch.randperm(len(patches.values), generator=torch.Generator().manual_seed(0))
    lanes = order[: len(order) // _LANES * _LANES].view(_LANES, -1)
    values = patches.values[lanes].to(device)  # [lanes, length, D]
    every_lane = torch.arange(_LANES, device=device)
    nearest = torch.zeros(lanes.shape, device=device)  # each one's greatest cosine with those that are kept
    kept = []
    for _ in range(_LARGEST_BANK // _LANES):
        waiting.heartbeat()
        kept.append(nearest.argmin(1))
        nearest = nearest.maximum((values @ values[every_lane, kept[-1]].T).amax(2))
    rows = lanes.gather(1, torch.stack(kept, dim=1).cpu()).flatten()
    return Bank(patches.values[rows], patches.keys[rows])


def threshold_for(bank: Bank, extractor: FeatureExtractor, good: LabeledDataset) -> float:
    """Return what few good files score above, when each is held against the patches of the other groups."""
    file_numbers = _files_of(good.images, good.indices)
    sampled = np.random.default_rng(0).permutation(file_numbers.max() + 1)[:_THRESHOLD_FILES]
    indices, scores = [], []
    for chunk in tokens_of(extractor, good.images, good.indices[np.isin(file_numbers, sampled)]):
        keys = torch.from_numpy(good.images.groups[chunk.indices]).long() + 1
        scores += _of_images(_distances(bank, chunk.values, keys, extractor.dist_ctx.device)).tolist()
        indices += chunk.indices.tolist()
    is_oddest = _is_oddest(np.array(scores), _files_of(good.images, np.array(indices)))
    file_scores = np.array(scores)[is_oddest]
    return float(np.quantile(file_scores, _THRESHOLD_QUANTILE, method="higher"))


def _files_of(images: Dataset, indices: np.ndarray) -> np.ndarray:
    """Return a number for each image, which the tiles and the frames of one file share."""
    return numbered(np.array([images.file_name(index) for index in indices.tolist()], object))[1]


def _is_oddest(scores: np.ndarray, file_numbers: np.ndarray) -> np.ndarray:
    oddest_first = np.argsort(-scores, kind="stable")
    _, first_mentions = np.unique(file_numbers[oddest_first], return_index=True)
    return np.isin(np.arange(len(scores)), oddest_first[first_mentions])


def _distances(bank: Bank, tokens: Tensor, keys: Tensor | None, device: torch.device) -> Tensor:
    """Return [images, patches]: 1 less the greatest cosine with the bank, but for its rows with an image's key."""
    by_image = []
    for rows in torch.arange(len(tokens)).split(64):
        patches = tokens[rows, 1:].flatten(0, 1)
        own_keys = torch.full((len(rows),), -1) if keys is None else keys[rows]
        cosines, _ = neighbors(bank, Bank(patches, own_keys.repeat_interleave(tokens.shape[1] - 1)), 1, device)
        by_image.append(1 - cosines.view(len(rows), -1))
    return torch.cat(by_image)


def _of_images(patch_scores: Tensor) -> Tensor:
    return patch_scores.topk(max(int(_ODDEST_SHARE * patch_scores.shape[1]), 1), dim=1).values.mean(1)
