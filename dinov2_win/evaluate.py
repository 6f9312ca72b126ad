"""Score a backbone's frozen features on labeled images, by k-NN, a linear probe or logistic regression."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from dinov2_win.cli import launching
from dinov2_win.cli.data_flags import add_data_options, add_dataset, data_settings
from dinov2_win.cli.parsing import Parser, above_zero, command, config_and_arch_overrides, positive, up_to, whole
from dinov2_win.config.schema import MAX_BATCH_SIZE
from dinov2_win.data.datasets.specs import locate
from dinov2_win.errors import UserError
from dinov2_win.evaluation.options import METRICS, EvaluateOptions, KnnOptions, LinearOptions, LogRegOptions, ScoredData
from dinov2_win.launch.launcher import Launch, launch
from dinov2_win.system import files
from dinov2_win.weights.locate import locate_weights

if TYPE_CHECKING:
    from dinov2_win.distributed.context import DistContext


@command
def main(argv: list[str]) -> None:
    """Run the command line `argv`, here or as a Slurm job."""
    args = build_parser().parse_intermixed_args(argv)
    options = _read_options(args)
    if args.slurm:
        folder = _prepare(options)
        launching.submit("evaluate", argv, args, folder)
    else:
        evaluate(options, launching.launch_options(args, options.config))


def evaluate(options: EvaluateOptions, launch_options: Launch) -> None:
    """Check the input, and run the evaluation on the ranks that `launch_options` describes."""
    folder = _prepare(options)
    launch(_evaluate_on_rank, options, folder, options=launch_options)


def _prepare(options: EvaluateOptions) -> Path:
    """Check that the images and the weights exist, and return the output folder."""
    locate(options.train_data)
    locate(options.val_data.spec)
    if isinstance(options.protocol, LinearOptions):
        for test_set in options.protocol.test_sets:
            locate(test_set.spec)
    locate_weights(options.weights)  # Any download happens here, since in a rank it would look like a hang.
    return files.writable_folder(options.output_dir)


def _evaluate_on_rank(dist_ctx: "DistContext", options: EvaluateOptions, folder: Path) -> None:
    from dinov2_win.evaluation.protocols import Evaluation  # This imports torch, which only the ranks need.

    Evaluation(dist_ctx, options, folder).run()


def build_parser() -> Parser:
    """Describe the command line. The second spelling of a flag is the original's."""
    parser = Parser("evaluate", __doc__)
    _add_common_flags(parser)
    _add_knn_flags(parser)
    _add_linear_flags(parser)
    _add_logreg_flags(parser)
    add_data_options(parser)
    launching.add_device_options(parser)
    launching.add_cluster_options(parser)
    return parser


def _add_common_flags(parser: Parser) -> None:
    parser.add_argument(
        "protocol",
        choices=("knn", "linear", "logreg", "log_regression"),
        metavar="knn|linear|logreg",
        help="the classifier: votes of the nearest training images (the quickest), a linear layer trained by SGD, "
        "or logistic regression",
    )
    parser.add_weights()
    add_dataset(
        parser,
        "--data",
        help="labeled images, in a subfolder for each class or in a table; unless they have "
        "splits, a fifth of each class is held out to be scored",
    )
    add_dataset(parser, "--train-data", "--train-dataset", help="in place of --data: the images to learn from")
    add_dataset(parser, "--val-data", "--val-dataset", help="and those to be scored on, with the same classes")
    parser.add_argument(
        "--output-dir", "--output_dir", required=True, metavar="DIR", help="the folder for results.json and the log"
    )
    parser.add_argument(
        "--image-size",
        type=positive,
        metavar="N",
        help="the side, in pixels, of the images that the model sees (default: the size stored with the weights)",
    )
    parser.add_argument(
        "--batch-size",
        type=up_to(MAX_BATCH_SIZE),
        metavar="N",
        help="images at a time on each card (default: 64); for linear, also the images in a training step, over all "
        "cards (default: 128)",
    )
    parser.add_argument(
        "--num-workers",
        type=whole,
        metavar="N",
        help="processes that decode images, for each card (default: as many as this machine can afford)",
    )
    parser.add_argument(
        "--metric-type",
        "--val-metric-type",
        choices=METRICS,
        default=ScoredData.metric,
        help="how accuracy is averaged: over images (the default), over classes (both per_class types), or over "
        "images that may have several right answers (imagenet_real_accuracy)",
    )
    parser.add_argument(
        "--real-labels",
        metavar="FILE",
        help="for imagenet_real_accuracy: a JSON file with a list of class numbers for each image, in the order of "
        "the file names",
    )
    parser.add_argument(
        "--val-class-mapping-fpath",
        metavar="FILE",
        help="for linear, if --val-data has only some of the classes, under other names: a .npy file with the number "
        "of the training class that each stands for",
    )
    parser.add_settings("a config of the original, for weights that do not describe themselves")


def _add_knn_flags(parser: Parser) -> None:
    group = parser.add_argument_group("knn")
    group.add_argument(
        "--nb-knn",
        "--nb_knn",
        type=positive,
        nargs="+",
        default=list(KnnOptions.ks),
        metavar="K",
        help="the numbers of neighbours that vote; each gets a score, and the main score uses 20 "
        "(default: 10 20 100 200)",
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
        "--quick", action="store_true", help="train on features that are computed once, instead of on random crops"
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
    group.add_argument(
        "--test-datasets", nargs="+", default=[], metavar="DIR|SPEC", help="also score the best classifier on these"
    )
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
    # This flag of the original has no effect, since every epoch is saved.
    group.add_argument("--save-checkpoint-frequency", help=argparse.SUPPRESS)


def _add_logreg_flags(parser: Parser) -> None:
    group = parser.add_argument_group("logreg")
    group.add_argument(
        "--finetune-dataset-str",
        metavar="DIR|SPEC",
        help="the images on which to choose the regularisation, C (default: a tenth of --train-data)",
    )
    group.add_argument("--finetune-on-val", action="store_true", help="choose C on --val-data")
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


def _read_options(args: argparse.Namespace) -> EvaluateOptions:
    flags = {"evaluation.image_size": args.image_size, "train.num_workers": args.num_workers}
    config, arch_overrides = config_and_arch_overrides(args, flags | data_settings(args))
    if bool(args.data) == bool(args.train_data or args.val_data) or bool(args.train_data) != bool(args.val_data):
        raise UserError("Give either --data, or both --train-data and --val-data.")
    return EvaluateOptions(
        weights=args.weights,
        train_data=args.data or args.train_data,
        val_data=ScoredData(args.data or args.val_data, args.metric_type, args.val_class_mapping_fpath),
        output_dir=args.output_dir,
        protocol=_read_protocol(args),
        is_one_dataset=bool(args.data),
        batch_size=args.batch_size,
        real_labels=args.real_labels,
        config=config,
        arch_overrides=arch_overrides,
    )


def _read_protocol(args: argparse.Namespace) -> KnnOptions | LinearOptions | LogRegOptions:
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
            test_sets=_read_test_sets(args),
        )
    return LogRegOptions(
        selection_data=ScoredData(args.finetune_dataset_str, args.metric_type) if args.finetune_dataset_str else None,
        select_on_val=args.finetune_on_val,
        device=args.train_features_device,
        dtype=args.train_dtype,
        max_iterations=args.max_train_iters,
    )


def _read_test_sets(args: argparse.Namespace) -> list[ScoredData]:
    specs = args.test_datasets
    metrics = args.test_metric_types or [args.metric_type] * len(specs)
    mappings = args.test_class_mapping_fpaths or [None] * len(specs)
    if len(metrics) != len(specs) or len(mappings) != len(specs):
        raise UserError("Give one metric type and one class mapping for each of --test-datasets, or none at all.")
    return [ScoredData(spec, metric, mapping) for spec, metric, mapping in zip(specs, metrics, mappings)]


if __name__ == "__main__":
    sys.exit(main())
