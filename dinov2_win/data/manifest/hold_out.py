"""Choosing whole groups to hold out. Every split that we make ourselves, inside a probe too, comes from here."""

import hashlib
from collections.abc import Iterable
from pathlib import PurePosixPath

import numpy as np


def hold_out(
    names: Iterable[str], labels: np.ndarray, groups: np.ndarray, fraction: float, is_seen: np.ndarray | None = None
) -> np.ndarray:
    """Return whether each file is held out: about `fraction` of each class, and never all of one.

    The choice goes by a hash of each file's own name, so that neither its place nor its format matters. Groups that a
    model has seen are passed over, if every class has others.
    """
    stems = (PurePosixPath(name).stem.encode(errors="surrogatepass") for name in names)
    hashes = np.array([int.from_bytes(hashlib.blake2b(stem, digest_size=8).digest()) for stem in stems], np.uint64)
    members, sizes, classes = _by_group(labels, groups)
    group_hashes = np.full(len(sizes), np.iinfo(np.uint64).max)
    np.minimum.at(group_hashes, members, hashes)
    order = np.lexsort((group_hashes, classes))
    by_class = np.split(order, np.flatnonzero(np.diff(classes[order])) + 1)

    is_fresh = np.ones(len(sizes), bool)
    if is_seen is not None:
        is_fresh[members[is_seen]] = False
        if not all(is_fresh[own].any() for own in by_class if len(own) > 1):
            is_fresh[:] = True

    is_held_out = np.zeros(len(sizes), bool)
    for own in by_class:
        candidates = own[is_fresh[own]][: len(own) - 1]
        if len(candidates):
            wanted = round(fraction * sizes[own].sum())
            count = np.abs(sizes[candidates].cumsum() - wanted).argmin() + 1
            is_held_out[candidates[:count]] = True
    return _keeping_every_class(is_held_out[members], labels, groups)


def halve(labels: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return whether each image is in the second of two random halves. A class's only group goes to the first."""
    members, sizes, classes = _by_group(labels, groups)
    is_second = np.zeros(len(sizes), bool)
    for label in np.unique(classes):
        is_second[rng.permutation(np.flatnonzero(classes == label))[1::2]] = True
    return _keeping_every_class(is_second[members], labels, groups)


def folds(labels: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Return each image's fold for cross-validation. A class's only group is in none, and has -1."""
    members, _, classes = _by_group(labels, groups)
    order = np.lexsort((np.random.default_rng(0).random(len(classes)), classes))
    order = order[np.bincount(classes)[classes[order]] > 1]
    fold_of_group = np.full(len(classes), -1)
    fold_of_group[order] = np.arange(len(order)) % count
    return fold_of_group[members]


def nested_shares(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a number below 1 for each image, such that those below any share are about that share of each class.

    Groups stay whole, and each class has one at 0.
    """
    members, _, classes = _by_group(labels, groups)
    rng = np.random.default_rng(0)
    shares = np.zeros(len(classes))
    for label in np.unique(classes):
        own = np.flatnonzero(classes == label)
        shares[own] = rng.permutation(len(own)) / len(own)
    return shares[members]


def _by_group(labels: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each member's group as a number from 0, and each group's size and class: the rarest among its members."""
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    commonest_first = np.argsort(-np.bincount(labels)[labels], kind="stable")
    classes = np.zeros(len(sizes), int)
    classes[members[commonest_first]] = labels[commonest_first]  # The last assignment stays.
    return members, sizes, classes


def _keeping_every_class(is_held_out: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Groups of mixed classes may have taken all of one. It then gets a group back."""
    for label in np.setdiff1d(labels, labels[~is_held_out]):
        if is_held_out[labels == label].all():
            is_held_out &= groups != groups[labels == label][0]
    return is_held_out
