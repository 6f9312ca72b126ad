"""What an evaluation is to be scored on. This module does not import torch."""

from collections.abc import Sequence
from typing import NamedTuple

METRICS = ("mean_accuracy", "mean_per_class_accuracy", "per_class_accuracy", "imagenet_real_accuracy")
OWN_TEST_SPLIT = "test"  # its name among the results


class ScoredData(NamedTuple):
    """Labeled images to score a classifier on."""

    spec: str  # a dataset, as the user has named it
    metric: str = METRICS[0]
    class_mapping: str | None = None  # a .npy file of the training classes that these classes stand for


class ScoredSets(NamedTuple):
    """All such sets of one evaluation."""

    val: ScoredData
    tests: Sequence[ScoredData] = ()
    with_test_split: bool = False  # of the data itself
    real_labels: str | None = None  # the JSON file that the metric imagenet_real_accuracy needs
