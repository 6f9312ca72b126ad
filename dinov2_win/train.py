"""Train a DINOv2 backbone on a folder of images. Running the same command again resumes."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

from dinov2_win.cli import launching
from dinov2_win.cli.parsing import INTERRUPTED, Parser, command, positive, read_layers
from dinov2_win.config import Config, build_config, resolve, with_values
from dinov2_win.config.loading import preset_name
from dinov2_win.config.validation import check_image_settings
from dinov2_win.data.specs import locate, parse_spec
from dinov2_win.errors import UserError
from dinov2_win.launch.launcher import launch
from dinov2_win.system import files
from dinov2_win.training.request import TrainRequest
from dinov2_win.training.run_folder import CHECKPOINTS, claimed
from dinov2_win.weights.checkpoints import saved_folders
from dinov2_win.weights.locate import locate_weights


def build_parser() -> Parser:
    parser = Parser("train", __doc__)
    parser.add_settings("a preset or a YAML file (default: finetune with --init, vits14 with --data)")
    add = parser.add_argument
    add("--data", "--train-dataset", metavar="DIR|SPEC", help="the images; without them, a short trial is run")
    add("--val-data", "--val-dataset", metavar="DIR|SPEC", help="class folders, for a k-NN score")
    add("--output-dir", "--output_dir", metavar="DIR", help="default: runs/<config>-<data folder>")
    add("--init", "--pretrained-weights", metavar="WEIGHTS", help="continue from these, such as dinov2_vits14")
    add("--steps", type=positive, metavar="N", help="the run's length; every warm-up scales with it")
    add("--stop-at", type=positive, metavar="STEP", help="pause there with a checkpoint, leaving the schedules alone")
    add("--no-resume", action="store_true", help="move an earlier run in the output folder aside, and start afresh")
    add("--accept-changed-data", action="store_true", help="resume although images were added, removed or altered")
    add("--eval-only", action="store_true", help="export the teacher and exit")
    add("--eval", nargs="?", help=argparse.SUPPRESS)  # the original takes it, to no effect
    launching.add_device_options(parser)
    launching.add_cluster_options(parser)
    return parser


@command
def main(argv: list[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    request = _request(args)
    config = request.config
    most_ranks = max(1, resolve(config).micro_batches // args.nnodes) if config.train.global_batch_size else None
    options = launching.launch_options(args, config, most_ranks)
    if not parse_spec(config.train.dataset_path).has_images:
        if args.data is not None or args.slurm:
            raise UserError("The dataset names no folder. Give --data FOLDER.")
        if config.student.pretrained_weights:
            locate_weights(config.student.pretrained_weights)
        launch(_run_on_rank, request, options=options)
        return 0

    for spec in filter(None, (config.train.dataset_path, config.evaluation.dataset_path)):
        locate(spec)
    folder = files.writable_folder(config.train.output_dir or _default_folder(args, config))
    if args.slurm:
        launching.submit("train", argv, args, folder)
        return 0
    request.config = with_values(config, {"train.output_dir": files.plain(folder)})
    init = config.student.pretrained_weights
    if options.leads and (args.no_resume or not saved_folders(folder / CHECKPOINTS)):
        if init:
            locate_weights(init)  # a long download would look like a hung rank
        elif args.eval_only:
            raise UserError(f"--eval-only needs a checkpoint to export, or --init, and {folder} offers none.")
    with claimed(folder, not args.no_resume, init) if options.leads else contextlib.nullcontext():
        reached = launch(_train_on_rank, request, options=options, saves_on_interrupt=True)
    return 0 if all(reached) else INTERRUPTED


def _request(args: argparse.Namespace) -> TrainRequest:
    args.config = args.config or ("finetune" if args.init else "vits14" if args.data else None)
    flags = {
        "train.dataset_path": args.data,
        "evaluation.dataset_path": args.val_data,
        "train.output_dir": args.output_dir,
        "student.pretrained_weights": args.init,
        "train.steps": args.steps,
    }
    from_file, cli_keys = read_layers(args, flags)
    if cli_keys.keys() & {
        "optim.epochs",
        "train.OFFICIAL_EPOCH_LENGTH",
        "train.passes",
    }:  # another way to say the length
        from_file = {key: value for key, value in from_file.items() if key not in ("train.steps", "train.passes")}
    own_data = (
        "train.dataset_path" in cli_keys
        and parse_spec(str(cli_keys["train.dataset_path"].value)).kind != "FashionMNIST"
    )
    if own_data and str(from_file.get("evaluation.dataset_path", [""])[0]).startswith("FashionMNIST:"):
        del from_file["evaluation.dataset_path"]  # the demo's clothes say nothing about other images
    config = build_config(from_file, cli_keys)
    if not config.student.pretrained_weights:
        check_image_settings(config)
    preset = preset_name(args.config) if args.config else ""
    return TrainRequest(config, frozenset(cli_keys), args.stop_at, args.eval_only, preset, args.accept_changed_data)


def _default_folder(args: argparse.Namespace, config: Config) -> Path:
    spec = parse_spec(config.train.dataset_path)
    data = files.full_path(spec.root).name if spec.root else "fashion_mnist"
    return Path("runs", f"{Path(args.config or 'default').stem}-{data}")


def _run_on_rank(*arguments: Any) -> Any:
    from dinov2_win.training.trial import run

    return run(*arguments)


def _train_on_rank(*arguments: Any) -> Any:
    from dinov2_win.training.trainer import train

    return train(*arguments)


if __name__ == "__main__":
    sys.exit(main())
