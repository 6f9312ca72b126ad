"""Score a backbone's frozen features on labeled images, as a classifier or as a segmenter."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from dinov2_win.cli import launching
from dinov2_win.cli.data_flags import add_data_options, add_dataset, data_settings
from dinov2_win.cli.embedded import announce
from dinov2_win.cli.parsing import Parser, command, positive, read_given, up_to, whole
from dinov2_win.cli.protocol_flags import add_protocol_flags, read_protocol, read_test_sets
from dinov2_win.config.schema import MAX_BATCH_SIZE
from dinov2_win.data.datasets.specs import is_same_dataset, locate, locate_masks
from dinov2_win.errors import UserError
from dinov2_win.evaluation.options import (
    METRICS,
    EvaluateOptions,
    ScoredData,
    SegmentationOptions,
)
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch
from dinov2_win.system import files
from dinov2_win.system.output_names import paths_inside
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
        launching.submit(
            "evaluate", argv, args, folder, [options.train_data, options.val_data.spec], options.config.data
        )
    else:
        evaluate(options, launching.launch_options(args, options.config))


def evaluate(options: EvaluateOptions, launch_options: Launch) -> None:
    """Check the input, and run the evaluation on the ranks that `launch_options` describes."""
    folder = _prepare(options)
    announce(folder)
    launch(_evaluate_on_rank, options, folder, options=launch_options)


def _prepare(options: EvaluateOptions) -> Path:
    """Check that the images and the weights exist, and return the output folder."""
    locate(options.train_data)
    locate(options.val_data.spec)
    for test_set in options.test_sets:
        locate(test_set.spec)
    if isinstance(options.protocol, SegmentationOptions):
        for masks in filter(None, [options.protocol.train_masks, options.protocol.val_masks]):
            locate_masks(masks)
    for weights in filter(None, [options.weights, options.baseline]):
        locate_weights(weights)  # Any download happens here, since in a rank it would look like a hang.
    return files.writable_folder(options.output_dir)


def _evaluate_on_rank(dist_ctx: "DistContext", options: EvaluateOptions, folder: Path) -> None:
    # These import torch, which only the ranks need.
    from dinov2_win.cli import evaluating
    from dinov2_win.evaluation.setup import within_free_memory

    with within_free_memory(dist_ctx):
        evaluating.evaluate(dist_ctx, options, folder)


def build_parser() -> Parser:
    """Describe the command line. The second spelling of a flag is the original's."""
    parser = Parser("evaluate", __doc__)
    _add_common_flags(parser)
    add_protocol_flags(parser)
    add_data_options(parser)
    launching.add_device_options(parser)
    launching.add_cluster_options(parser)
    return parser


def _add_common_flags(parser: Parser) -> None:
    parser.add_argument(
        "protocol",
        choices=("knn", "linear", "logreg", "log_regression", "segmentation"),
        metavar="knn|linear|logreg|segmentation",
        help="the classifier: votes of the nearest training images (the quickest), a linear layer trained by SGD, "
        "logistic regression, or a class for each pixel",
    )
    parser.add_weights()
    parser.add_argument("--baseline", metavar="WEIGHTS", help="also score these, on the same images at the same size")
    add_dataset(
        parser,
        "--data",
        help="labeled images, in a subfolder for each class or in a table; unless they have "
        "splits, a fifth of each class is held out to be scored",
    )
    add_dataset(parser, "--train-data", "--train-dataset", help="in place of --data: the images to learn from")
    add_dataset(parser, "--val-data", "--val-dataset", help="and those to be scored on, with the same classes")
    parser.add_argument(
        "--output-dir",
        "--output_dir",
        metavar="DIR",
        help="the folder for the results, the report and the model (default: runs/<protocol>-<weights>)",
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
        help="if --val-data has only some of the classes, under other names: a .npy file with the number "
        "of the training class that each stands for",
    )
    parser.add_settings("a config of the original, for weights that do not describe themselves")


def _read_options(args: argparse.Namespace) -> EvaluateOptions:
    flags = {"evaluation.image_size": args.image_size, "train.num_workers": args.num_workers}
    given = read_given(args, flags | data_settings(args))
    if bool(args.data) == bool(args.train_data or args.val_data) or bool(args.train_data) != bool(args.val_data):
        raise UserError("Give either --data, or both --train-data and --val-data.")
    protocol = read_protocol(args)
    is_one_dataset = bool(args.data) or (
        is_same_dataset(args.train_data, args.val_data) and args.train_masks == args.val_masks
    )
    (usual_folder,) = paths_inside(Path("runs"), [f"{protocol.name}-{files.full_path(args.weights).stem}"])
    return EvaluateOptions(
        weights=args.weights,
        train_data=args.data or args.train_data,
        val_data=ScoredData(args.data or args.val_data, args.metric_type, args.val_class_mapping_fpath),
        output_dir=args.output_dir or str(usual_folder),
        protocol=protocol,
        baseline=args.baseline,
        test_sets=read_test_sets(args),
        scores_test_split=args.test,
        is_one_dataset=is_one_dataset,
        batch_size=args.batch_size,
        real_labels=args.real_labels,
        config=given.config,
        given=given.keys,
        arch_overrides=given.arch_overrides,
    )


if __name__ == "__main__":
    sys.exit(main())
