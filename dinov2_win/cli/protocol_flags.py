"""The flags of each protocol of `evaluate`. The second spelling of a flag is the original's."""

import argparse

from dinov2_win.cli.data_flags import AppendSource
from dinov2_win.cli.parsing import Parser, above_zero, positive, up_to, whole
from dinov2_win.data.datasets.specs import is_same_dataset
from dinov2_win.errors import UserError
from dinov2_win.evaluation.options import (
    METRICS,
    KnnOptions,
    LinearOptions,
    LogRegOptions,
    Protocol,
    ScoredData,
    SegmentationOptions,
)


def add_protocol_flags(parser: Parser) -> None:
    """Add a group of flags for each protocol."""
    _add_test_flags(parser)
    _add_knn_flags(parser)
    _add_linear_flags(parser)
    _add_logreg_flags(parser)
    _add_segmentation_flags(parser)


def _add_test_flags(parser: Parser) -> None:
    group = parser.add_argument_group("test sets")
    group.add_argument("--test", action="store_true", help="also score the data's own test split")
    group.add_argument("--test-datasets", nargs="+", default=[], metavar="DIR|SPEC", help="also score on these")
    group.add_argument(
        "--test-metric-types",
        nargs="+",
        choices=METRICS,
        metavar="TYPE",
        help="a metric type for each of --test-datasets (default: that of --metric-type)",
    )
    group.add_argument(
        "--test-class-mapping-fpaths",
        nargs="+",
        metavar="FILE",
        help="a file like that of --val-class-mapping-fpath for each of --test-datasets",
    )


def _add_knn_flags(parser: Parser) -> None:
    group = parser.add_argument_group("knn")
    group.add_argument(
        "--nb-knn",
        "--nb_knn",
        type=positive,
        nargs="+",
        default=list(KnnOptions.ks),
        metavar="K",
        help="the numbers of neighbours that vote; each gets a score, and the main score uses 20, or else the "
        "first (default: 10 20 100 200)",
    )
    group.add_argument(
        "--temperature",
        type=above_zero,
        default=KnnOptions.temperature,
        help="the lower it is, the more the nearest neighbours' votes count (default: %(default)s)",
    )
    group.add_argument(
        "--n-per-class-list",
        type=int,
        nargs="+",
        default=[-1],  # the original's way to say "all images"
        metavar="N",
        help="also score with only this many training images of each class",
    )
    group.add_argument(
        "--n-tries",
        type=up_to(1000),
        default=KnnOptions.trials,
        metavar="N",
        help="average those scores over this many random choices of images (default: %(default)s)",
    )
    # This flag of the original has no effect, since features are always gathered on the CPU.
    group.add_argument("--gather-on-cpu", action="store_true", help=argparse.SUPPRESS)


def _add_linear_flags(parser: Parser) -> None:
    group = parser.add_argument_group("linear")
    group.add_argument(
        "--quick",
        action="store_true",
        help="train on features that are computed once, instead of on random crops; for segmentation, use patch k-NN",
    )
    group.add_argument(
        "--epochs",
        type=positive,
        default=LinearOptions.epochs,
        metavar="N",
        help="the length of training; progress is saved after each epoch (default: %(default)s)",
    )
    group.add_argument(
        "--epoch-length",
        type=positive,
        metavar="STEPS",
        help="the steps in an epoch (default: 1250, or with --quick, ten passes over the images)",
    )
    group.add_argument(
        "--learning-rates",
        type=above_zero,
        nargs="+",
        default=list(LinearOptions.learning_rates),
        metavar="RATE",
        help="the rates to try side by side; the best is reported (default: 13 rates, from 1e-5 to 0.1)",
    )
    group.add_argument(
        "--eval-period-iterations",
        type=whole,
        default=LinearOptions.eval_period,
        metavar="STEPS",
        help="print the score so far this often, or never if 0 (default: %(default)s)",
    )
    group.add_argument("--no-resume", action="store_true", help="start again, even if --output-dir has saved progress")
    group.add_argument("--classifier-fpath", metavar="FILE", help="start from the classifiers saved in this file")
    # This flag of the original has no effect, since every epoch is saved.
    group.add_argument("--save-checkpoint-frequency", help=argparse.SUPPRESS)


def _add_logreg_flags(parser: Parser) -> None:
    group = parser.add_argument_group("logreg")
    group.add_argument(
        "--finetune-dataset-str",
        metavar="DIR|SPEC",
        help="the images on which to choose the regularisation, C (default: a tenth of --train-data)",
    )
    group.add_argument(
        "--choose-on-val",
        "--finetune-on-val",
        dest="finetune_on_val",
        action="store_true",
        help="choose C, or for linear the best classifier, on the scored images, as the paper does; that flatters them",
    )
    group.add_argument(
        "--train-features-device",
        choices=("cpu", "cuda"),
        default=LogRegOptions.device,
        help="where to fit the regression (default: %(default)s)",
    )
    group.add_argument(
        "--train-dtype",
        choices=("float32", "float64"),
        default=LogRegOptions.dtype,
        help="the precision of the fit (default: %(default)s)",
    )
    group.add_argument(
        "--max-train-iters",
        type=positive,
        default=LogRegOptions.max_iterations,
        metavar="N",
        help="the most iterations of the solver for each value of C (default: %(default)s)",
    )


def _add_segmentation_flags(parser: Parser) -> None:
    add = parser.add_argument_group(
        "segmentation", "Masks that are not named are looked for near their images."
    ).add_argument
    add("--masks", action=AppendSource, metavar="DIR", help="the masks of --data")
    add("--train-masks", action=AppendSource, metavar="DIR", help="the masks of --train-data")
    add("--val-masks", action=AppendSource, metavar="DIR", help="the masks of --val-data")
    add(
        "--steps",
        type=up_to(10_000_000),
        metavar="N",
        help="the probe's length (default: 100 passes, within 500 to 40,000)",
    )
    add(
        "--fresh-crops",
        action="store_true",
        help="compute new crops for every step, as the paper does, even of few images",
    )


def read_protocol(args: argparse.Namespace) -> Protocol:
    """Return the options of the protocol that was chosen."""
    if args.protocol == "segmentation":
        return SegmentationOptions(
            args.masks or args.train_masks, args.val_masks, args.quick, args.steps, args.fresh_crops
        )
    if args.protocol == "knn":
        return KnnOptions(
            ks=args.nb_knn,
            temperature=args.temperature,
            shots=[count for count in args.n_per_class_list if count > 0],
            trials=args.n_tries,
        )
    if args.protocol == "linear":
        return LinearOptions(
            quick=args.quick,
            epochs=args.epochs,
            epoch_length=args.epoch_length,
            learning_rates=args.learning_rates,
            eval_period=args.eval_period_iterations,
            resume=not args.no_resume,
            initial_classifiers=args.classifier_fpath,
            select_on_val=args.finetune_on_val,
        )
    selection = args.finetune_dataset_str
    is_val = bool(selection) and is_same_dataset(selection, args.data or args.val_data)
    return LogRegOptions(
        selection_data=ScoredData(selection, args.metric_type) if selection and not is_val else None,
        select_on_val=args.finetune_on_val or is_val,
        device=args.train_features_device,
        dtype=args.train_dtype,
        max_iterations=args.max_train_iters,
    )


def read_test_sets(args: argparse.Namespace) -> list[ScoredData]:
    """Return the further sets that are to be scored."""
    specs = args.test_datasets
    metrics = args.test_metric_types or [args.metric_type] * len(specs)
    mappings = args.test_class_mapping_fpaths or [None] * len(specs)
    if len(metrics) != len(specs) or len(mappings) != len(specs):
        raise UserError("Give one metric type and one class mapping for each of --test-datasets, or none at all.")
    return [ScoredData(spec, metric, mapping) for spec, metric, mapping in zip(specs, metrics, mappings)]
