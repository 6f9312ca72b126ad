"""Score a backbone's frozen features on class folders, by k-NN, a linear probe or logistic regression."""

import argparse
import sys
from typing import Any

from dinov2_win.cli import launching
from dinov2_win.cli.parsing import Parser, above_zero, command, config_and_arch_overrides, positive, whole
from dinov2_win.data.specs import locate
from dinov2_win.launch.launcher import launch
from dinov2_win.system import files
from dinov2_win.weights.locate import locate_weights

METRICS = ("mean_accuracy", "mean_per_class_accuracy", "per_class_accuracy", "imagenet_real_accuracy")


def build_parser() -> Parser:
    parser = Parser("evaluate", __doc__)
    add = parser.add_argument
    add("protocol", choices=("knn", "linear", "logreg", "log_regression"), metavar="knn|linear|logreg")
    parser.add_weights()
    add("--train-data", "--train-dataset", required=True, metavar="DIR|SPEC", help="class folders to learn from")
    add("--val-data", "--val-dataset", required=True, metavar="DIR|SPEC", help="class folders to score on")
    add("--output-dir", "--output_dir", required=True, metavar="DIR")
    add("--image-size", type=positive, metavar="N", help="default: the size stored with the weights")
    add("--batch-size", type=positive, metavar="N", help="default: 64; for linear 128, over all ranks")
    add("--num-workers", type=whole, metavar="N")
    add("--metric-type", "--val-metric-type", choices=METRICS, default=METRICS[0])
    add("--real-labels", metavar="FILE", help="for imagenet_real_accuracy: a JSON list of labels for each image")
    add("--val-class-mapping-fpath", metavar="FILE", help="a .npy of the training classes that --val-data's stand for")
    parser.add_settings("a config of the original, for weights that do not describe themselves")

    add = parser.add_argument_group("knn").add_argument
    add("--nb-knn", "--nb_knn", type=positive, nargs="+", default=[10, 20, 100, 200], metavar="K")
    add("--temperature", type=above_zero, default=0.07)
    add("--n-per-class-list", type=int, nargs="+", default=[-1], metavar="N", help="few-shot: images for each class")
    add("--n-tries", type=positive, default=1, metavar="N", help="few-shot trials to average")
    add("--gather-on-cpu", action="store_true", help=argparse.SUPPRESS)  # features always are

    add = parser.add_argument_group("linear").add_argument
    add("--quick", action="store_true", help="train on features computed once, without augmentation")
    add("--epochs", type=positive, default=10, metavar="N")
    add("--epoch-length", type=positive, metavar="STEPS", help="default: 1250, or with --quick ten passes")
    add("--learning-rates", type=above_zero, nargs="+", metavar="RATE", help="default: 13, from 1e-5 to 0.1")
    add("--eval-period-iterations", type=whole, default=1250, metavar="STEPS")
    add("--no-resume", action="store_true")
    add("--classifier-fpath", metavar="FILE", help="start from these saved classifiers")
    add("--test-datasets", nargs="+", default=[], metavar="DIR|SPEC", help="also score the best classifier on these")
    add("--test-metric-types", nargs="+", choices=METRICS, metavar="TYPE")
    add("--test-class-mapping-fpaths", nargs="+", metavar="FILE")
    add("--save-checkpoint-frequency", help=argparse.SUPPRESS)  # every epoch is saved

    add = parser.add_argument_group("logreg").add_argument
    add("--finetune-dataset-str", metavar="DIR|SPEC", help="choose C on these (default: a tenth of --train-data)")
    add("--finetune-on-val", action="store_true", help="choose C on --val-data")
    add("--train-features-device", choices=("cpu", "cuda"), default="cpu")
    add("--train-dtype", choices=("float32", "float64"), default="float64")
    add("--max-train-iters", type=positive, default=1000, metavar="N")
    launching.add_device_options(parser)
    launching.add_cluster_options(parser)
    return parser


@command
def main(argv: list[str]) -> None:
    args = build_parser().parse_intermixed_args(argv)
    args.protocol = args.protocol.replace("log_regression", "logreg")
    flags = {"evaluation.image_size": args.image_size, "train.num_workers": args.num_workers}
    config, arch_overrides = config_and_arch_overrides(args, flags)
    for spec in (args.train_data, args.val_data, *args.test_datasets):
        locate(spec)
    locate_weights(args.weights)  # a long download would look like a hung rank
    folder = files.writable_folder(args.output_dir)
    if args.slurm:
        launching.submit("evaluate", argv, args, folder)
    else:
        options = launching.launch_options(args, config)
        launch(_evaluate_on_rank, args, config, arch_overrides, options=options)


def _evaluate_on_rank(*arguments: Any) -> Any:
    from dinov2_win.evaluation.protocols import evaluate

    return evaluate(*arguments)


if __name__ == "__main__":
    sys.exit(main())
