"""What `evaluate`, `embed` and `predict` are asked to do. This module does not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from dinov2_win.config import Config

METRICS = ("mean_accuracy", "mean_per_class_accuracy", "per_class_accuracy", "imagenet_real_accuracy")


@dataclass(frozen=True)
class ScoredData:
    """Labeled images to score a classifier on."""

    spec: str  # a folder of class folders, or a dataset string
    metric: str = "mean_accuracy"  # one of METRICS
    class_mapping: str | None = None  # a .npy file of the training classes that these classes stand for


@dataclass(frozen=True)
class KnnOptions:
    """The options of weighted k-nearest-neighbor classification."""

    name: ClassVar[str] = "knn"
    title: ClassVar[str] = "k-NN"

    ks: Sequence[int] = (10, 20, 100, 200)
    temperature: float = 0.07
    shots: Sequence[int] = ()  # for few-shot scores: the numbers of training images to keep of each class
    trials: int = 1  # how many random choices of those images to average over


@dataclass(frozen=True)
class LinearOptions:
    """The options of the linear probe."""

    name: ClassVar[str] = "linear"
    title: ClassVar[str] = "The linear probe"

    quick: bool = False  # train on features of the central crop, computed once, instead of on fresh random crops
    epochs: int = 10
    epoch_length: int | None = None  # in steps; None leaves it to `linear.ProbeSettings.from_options`
    learning_rates: Sequence[float] = (1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2, 5e-2, 0.1)
    eval_period: int = 1250  # the steps between logged scores; 0 logs none
    resume: bool = True
    initial_classifiers: str | None = None  # a file that an earlier probe saved
    select_on_val: bool = False  # as the paper does


@dataclass(frozen=True)
class LogRegOptions:
    """The options of logistic regression."""

    name: ClassVar[str] = "logreg"
    title: ClassVar[str] = "Logistic regression"

    # The regularization is chosen on `selection_data`, on the validation set, or else on a tenth of the training set.
    selection_data: ScoredData | None = None
    select_on_val: bool = False
    device: str = "cpu"  # or "cuda"
    dtype: str = "float64"  # or "float32"
    max_iterations: int = 1000


@dataclass(frozen=True)
class SegmentationOptions:
    """The options of the segmentation probes. Masks that are not named are looked for near their images."""

    name: ClassVar[str] = "segmentation"
    title: ClassVar[str] = "Segmentation"

    train_masks: str | None = None
    val_masks: str | None = None
    quick: bool = False  # patch k-NN, instead of the linear probe
    steps: int | None = None
    fresh_crops: bool = False


Protocol = KnnOptions | LinearOptions | LogRegOptions | SegmentationOptions


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions:
    """One evaluation: the weights, the images and the protocol."""

    weights: str
    train_data: str
    val_data: ScoredData
    output_dir: str
    protocol: Protocol
    baseline: str | None = None  # other weights, to be scored in the same way
    test_sets: Sequence[ScoredData] = ()
    scores_test_split: bool = False  # of the data itself
    is_one_dataset: bool = False  # whether the two are one, which is to be split
    batch_size: int | None = None
    real_labels: str | None = None  # the JSON file that the metric imagenet_real_accuracy needs
    config: Config = field(default_factory=Config)
    given: frozenset[str] = frozenset()  # the keys that the user has set; others may come from the model
    arch_overrides: Mapping[str, Any] = field(default_factory=dict)  # for weights that do not describe themselves


@dataclass(frozen=True, kw_only=True)
class EmbedOptions:
    """One file of features: the weights, the images and where to write it."""

    weights: str
    data: str
    output: str  # a .npz or .csv file
    patches: bool = False
    batch_size: int | None = None
    config: Config = field(default_factory=Config)
    given: frozenset[str] = frozenset()  # the keys that the user has set; others may come from the model
    arch_overrides: Mapping[str, Any] = field(default_factory=dict)  # for weights that do not describe themselves


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """One set of predictions: the evaluation whose model makes them, the images and where to write them."""

    model: str
    data: str
    output: str  # a .csv file or a folder
    batch_size: int | None = None
    config: Config = field(default_factory=Config)
    given: frozenset[str] = frozenset()  # the keys that the user has set; others may come from the model
