"""What the neighbors of images tell about a dataset: copies, wrong labels, strays, and what is worth labeling.

Images go by their rows among the features. Nothing here is trained.
"""

import warnings
from typing import NamedTuple

import numpy as np
import scipy
import torch
import torch.nn.functional as F

from dinov2_win.evaluation.neighbors import Bank, neighbors

NEIGHBORS = 20
NEAR_COPY = 0.98  # a cosine that different photos of one kind rarely reach

_TEMPERATURE = 0.07  # of the vote, as in k-NN
_FEWEST_PAIRS = 1000  # that are listed, however unlike they are
_ROUND = 25  # suggestions from one clustering
_MOST_CLUSTERS = 500
_MOST_CLUSTERED = 20_000  # images, drawn at random
_SMALLEST_CLUSTER = 6  # Smaller ones are mostly strays, and come last.
_TYPICALITY_QUERIES = 2048  # at a time


class Nearest(NamedTuple):
    """Each image's neighbors [images, k], nearest first. Where there are too few, a similarity is -inf."""

    similarities: np.ndarray
    rows: np.ndarray

    @classmethod
    def among(cls, bank: Bank, device: torch.device) -> "Nearest":
        """Search all of `bank` for each of its own rows, whose keys must not be 0."""
        return cls(*(own.numpy() for own in neighbors(bank, bank, NEIGHBORS, device)))


class Pairs(NamedTuple):
    """Images that are much alike."""

    rows: np.ndarray  # [pairs, 2]
    similarities: np.ndarray
    are_identical: np.ndarray  # in the pixels that the model sees
    cross_splits: np.ndarray


def likeliest_copies(nearest: Nearest, digests: np.ndarray, splits: np.ndarray) -> Pairs:
    """Rank pairs of neighbors. Identical ones come first, and of those the ones that cross a split."""
    own, place = np.nonzero(np.isfinite(nearest.similarities))
    both = np.sort(np.stack([own, nearest.rows[own, place]], axis=1), axis=1)
    _, first_mentions = np.unique(both[:, 0] * len(digests) + both[:, 1], return_index=True)
    rows = both[first_mentions]
    are_identical = digests[rows[:, 0]] == digests[rows[:, 1]]
    similarities = np.where(are_identical, 1, nearest.similarities[own, place][first_mentions].clip(max=1))
    cross_splits = splits[rows[:, 0]] != splits[rows[:, 1]]

    count = max(_FEWEST_PAIRS, min(np.count_nonzero(similarities >= NEAR_COPY), len(digests)))
    order = np.lexsort((~cross_splits, -similarities, ~are_identical))[:count]
    return Pairs(rows[order], similarities[order], are_identical[order], cross_splits[order])


def vote_on_labels(nearest: Nearest, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the share of its neighbors' vote that each image's label gets, and the label that gets the most."""
    weights = np.exp((nearest.similarities.astype(float) - 1) / _TEMPERATURE)
    theirs = labels[nearest.rows]
    totals = weights.sum(1)
    shares = np.divide((weights * (theirs == labels[:, None])).sum(1), totals, np.ones(len(labels)), where=totals > 0)
    # These are the votes for each neighbor's label, which need no room for every class.
    votes = np.stack([(weights * (theirs == column[:, None])).sum(1) for column in theirs.T], axis=1)
    return shares, np.where(totals > 0, theirs[np.arange(len(labels)), votes.argmax(1)], labels)


def stray_scores(nearest: Nearest) -> np.ndarray:
    """Return the distance within which each image has 1% of the others, so that a few strays cannot hide each other."""
    wanted = np.clip(len(nearest.rows) // 100, 3, NEIGHBORS)
    found = np.isfinite(nearest.similarities).sum(1)
    similarities = nearest.similarities[np.arange(len(found)), np.clip(found, 1, wanted) - 1]
    return np.where(found > 0, 1 - similarities, 0)


def worth_labeling(features: torch.Tensor, is_labeled: np.ndarray, count: int) -> list[int]:
    """Return unlabeled images that are typical of the clusters with the fewest labels (Hacohen et al., 2022).

    They are chosen in rounds, each of which counts those before as labeled. So the list is good wherever one stops.
    """
    rng = np.random.default_rng(0)
    unlabeled = rng.permutation(np.flatnonzero(~is_labeled))[:_MOST_CLUSTERED]
    rows = np.concatenate([unlabeled, rng.permutation(np.flatnonzero(is_labeled))[:_MOST_CLUSTERED]])
    points = F.normalize(features[rows], dim=1).numpy()
    is_taken = is_labeled[rows]
    count = min(count, len(unlabeled))
    chosen: list[int] = []
    while len(chosen) < count:
        wanted = min(_ROUND, count - len(chosen))
        clusters = _cluster(points, min(int(is_taken.sum()) + wanted, _MOST_CLUSTERS), rng)
        for _ in range(wanted):
            place = _most_typical(points, clusters == _neediest(clusters, is_taken), is_taken)
            is_taken[place] = True
            chosen.append(int(rows[place]))
    return chosen


def _cluster(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # of empty clusters, which do no harm
        return scipy.cluster.vq.kmeans2(points, count, iter=20, minit="points", rng=rng)[1]


def _neediest(clusters: np.ndarray, is_taken: np.ndarray) -> int:
    """Return the cluster with the fewest labels, and of those the largest."""
    sizes = np.bincount(clusters)
    labeled = np.bincount(clusters, weights=is_taken)
    return int(np.lexsort((-sizes, labeled, sizes < _SMALLEST_CLUSTER, labeled == sizes))[0])


def _most_typical(points: np.ndarray, is_member: np.ndarray, is_taken: np.ndarray) -> int:
    """Return the free member of a cluster that is nearest, on average, to its neighbors there."""
    members = torch.from_numpy(points[is_member])
    count = min(NEIGHBORS, len(members) // 2) + 1  # with itself
    closeness = torch.cat([(own @ members.T).topk(count).values.mean(1) for own in members.split(_TYPICALITY_QUERIES)])
    return int(np.flatnonzero(is_member)[np.where(is_taken[is_member], -np.inf, closeness).argmax()])
