"""Train a DINOv2 backbone on a folder of images. Running the same command again resumes."""

import argparse
import dataclasses
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dinov2_win.cli import launching
from dinov2_win.cli.data_flags import add_data_options, add_dataset, data_settings
from dinov2_win.cli.embedded import announce
from dinov2_win.cli.parsing import INTERRUPTED, Parser, command, positive, read_layers
from dinov2_win.config import Config, build_config, resolve, with_values
from dinov2_win.config.loading import Settings, preset_name
from dinov2_win.config.validation import check_image_settings, check_normalization_scale
from dinov2_win.data.datasets.specs import locate, locate_masks, parse_spec
from dinov2_win.errors import UserError
from dinov2_win.launch import slurm
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch
from dinov2_win.system import extras, files
from dinov2_win.training.request import TrainRequest
from dinov2_win.training.run_folder import CHECKPOINTS, START_AFRESH, claimed, has_config, written_config
from dinov2_win.weights.checkpoints import newest_state, saved_folders
from dinov2_win.weights.locate import locate_weights

if TYPE_CHECKING:
    from dinov2_win.distributed.context import DistContext

log = logging.getLogger("dinov2_win.train")  # Under `python -m`, `__name__` would be "__main__".


def build_parser() -> Parser:
    """Declare the command's flags. Second spellings are those of the original DINOv2."""
    parser = Parser("train", __doc__)
    parser.add_settings(
        "a preset or a YAML file (default: distill with --teacher, finetune with --init, or else vits14)"
    )
    add = parser.add_argument
    add_dataset(parser, "--data", "--train-dataset", help="the images; without them, a short trial is run")
    add_dataset(
        parser,
        "--val-data",
        "--val-dataset",
        help="labeled images to score the model by (default: the validation split of --data); --data itself is split",
    )
    add_dataset(parser, "--val-masks", help="the segmentation masks of --val-data, to follow the mIoU by")
    add("--output-dir", "--output_dir", metavar="DIR", help="the run's folder (default: runs/<config>-<data folder>)")
    add("--init", "--pretrained-weights", metavar="WEIGHTS", help="continue from these, such as dinov2_vits14")
    add("--keep-heads", action="store_true", help="also continue from the heads of --init, which a run's teacher has")
    add("--teacher", metavar="WEIGHTS", help="distill this frozen model into the student")
    add("--extend", metavar="RUN", help="go on from a finished run's settings, weights and heads, in a new run")
    add("--steps", type=positive, metavar="N", help="the run's length; every warm-up scales with it")
    add("--stop-at", type=positive, metavar="STEP", help="pause there with a checkpoint, leaving the schedules alone")
    add("--no-resume", action="store_true", help="move an earlier run in the output folder aside, and start afresh")
    add("--accept-changed-data", action="store_true", help="resume although images were added, removed or altered")
    add("--eval-only", action="store_true", help="export the teacher and exit")
    add("--eval", nargs="?", help=argparse.SUPPRESS)  # the original takes it, to no effect
    add_data_options(parser)
    launching.add_device_options(parser)
    launching.add_cluster_options(parser)
    return parser


@command
def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    args = build_parser().parse_intermixed_args(argv)
    if args.extend:
        _expand_extend(args)
    else:
        args.config = args.config or _default_preset(args)
    request = _build_request(args)
    config = request.config
    asked_folder = Path(config.train.output_dir or _default_folder(args.config, config))
    paused = None if args.no_resume else newest_state(files.full_path(asked_folder) / CHECKPOINTS)
    options = launching.launch_options(args, config, _most_ranks(config, paused, args.nnodes))

    if not (parse_spec(config.train.dataset_path).has_images or request.inherits_config):
        if args.data is not None or args.slurm:
            raise UserError("The dataset names no folder. Give --data FOLDER.")
        trial(request, options)
        return 0

    if not request.inherits_config:
        _check_inputs(config)
    folder = files.writable_folder(asked_folder)
    announce(folder)
    if args.slurm:
        _check_start(request, folder, resume=not args.no_resume)
        if args.no_resume:
            files.write_atomically(folder / START_AFRESH, "")
        datasets = [config.train.dataset_path, config.evaluation.dataset_path]
        launching.submit("train", argv, args, folder, datasets, config.data)
        return 0
    # Slurm repeats the command line of a job that it requeues, and --no-resume is meant to act only once.
    has_started_afresh = slurm.was_requeued() and not (folder / START_AFRESH).exists()
    was_not_interrupted = train(request, folder, options, resume=not args.no_resume or has_started_afresh)
    return 0 if was_not_interrupted else INTERRUPTED


def train(request: TrainRequest, folder: Path, options: Launch, resume: bool = True) -> bool:
    """Start or resume the run in `folder`, and wait for it. Return False if it was interrupted before its end."""
    config = with_values(request.config, {"train.output_dir": files.plain(folder)})
    request = dataclasses.replace(request, config=config)
    if not options.leads:  # the run's files are on another machine, or belong to another process
        return all(launch(_train_on_rank, request, options=options, saves_on_interrupt=True))

    _check_start(request, folder, resume)
    with claimed(folder, resume, needed=[config.student.pretrained_weights, config.distill.teacher]) as marker:
        request = dataclasses.replace(request, marker=marker)
        return all(launch(_train_on_rank, request, options=options, saves_on_interrupt=True))


def trial(request: TrainRequest, options: Launch) -> None:
    """Take a few steps on the bundled images, and report their speed and memory."""
    _check_initial_weights(request)
    launch(_trial_on_rank, request, options=options)


def _check_inputs(config: Config) -> None:
    evaluation = config.evaluation
    for dataset in filter(None, [config.train.dataset_path, evaluation.dataset_path]):
        locate(dataset)
    if evaluation.masks_path:
        locate_masks(evaluation.masks_path)
    if evaluation.masks_path and not evaluation.dataset_path:
        raise UserError("--val-masks needs --val-data, the images that the masks belong to.")
    if evaluation.best_by == "miou" and not evaluation.masks_path:
        raise UserError("evaluation.best_by=miou needs --val-masks.")
    if config.train.wandb_project:
        extras.require("train.wandb_project", "wandb")
    if config.train.mlflow_experiment:
        extras.require("train.mlflow_experiment", "mlflow")


def _check_start(request: TrainRequest, folder: Path, resume: bool) -> None:
    """Refuse a run that has neither a checkpoint to resume from nor what a new run needs."""
    if resume and saved_folders(folder / CHECKPOINTS):
        return
    if request.eval_only and not request.config.student.pretrained_weights:
        raise UserError(f"--eval-only needs a checkpoint to export, or --init, and {folder} offers none.")
    _check_initial_weights(request)


def _check_initial_weights(request: TrainRequest) -> None:
    """Refuse a new run that lacks the weights it needs, and fetch the others. In a rank that would look like a hang."""
    config = request.config
    init = config.student.pretrained_weights
    check_normalization_scale(config)
    if config.student.keep_heads and not init:
        raise UserError("This run continues from another, with its heads. Give that one as --init RUN.")
    if not config.distill.teacher and (request.preset == "distill" or config.distill.loss != "auto"):
        raise UserError("Distillation needs a model to learn from. Give --teacher, such as --teacher dinov2_vitb14.")
    if not init and not config.adapt.trains_everything:
        log.warning("Without --init, the weights that `adapt` freezes stay random.")
    for name in filter(None, [init, config.distill.teacher]):
        locate_weights(name)


def _train_on_rank(dist_ctx: "DistContext", request: TrainRequest) -> bool:
    from dinov2_win.training import trainer  # only the ranks import torch

    return trainer.train(dist_ctx, request)


def _trial_on_rank(dist_ctx: "DistContext", request: TrainRequest) -> None:
    from dinov2_win.training.trial import run_trial

    run_trial(dist_ctx, request)


def _expand_extend(args: argparse.Namespace) -> None:
    """Turn `--extend RUN` into the flags that it stands for."""
    if args.init or args.config:
        raise UserError("--extend takes the config and the weights from its run. Leave out --config and --init.")
    run = files.full_path(args.extend)
    if launching.leads(args) or has_config(run):  # Any other machine gets the settings from the first.
        args.config = str(written_config(run))
    args.init = files.plain(run)
    args.overrides = [*_settings_to_extend(run), *args.overrides]
    args.output_dir = args.output_dir or files.plain(run.with_name(f"{run.name}-extended"))
    if files.full_path(args.output_dir) == run:
        raise UserError(f"An extension is a new run, which leaves {run} as it is. Choose another --output-dir.")


def _settings_to_extend(run: Path) -> list[str]:
    """Keep the heads, and leave open again what the run has filled in for its own cards and its own teacher."""
    state = newest_state(run / CHECKPOINTS)
    asked = state["settings"]["asked"] if state else {}
    steps = state["settings"]["settled"]["train.steps"] if state else None
    if state and steps and state["step"] < steps:
        log.warning(
            "%s is paused at step %d of %d. To finish it instead, repeat its command.", run, state["step"], steps
        )
    filled_in = ("train.global_batch_size", "train.precision", "distill.loss")
    left_open = [key for key in filled_in if asked.get(key, "") in (None, "auto")]
    return ["student.keep_heads=true", *(f"{key}=auto" for key in left_open)]


def _default_preset(args: argparse.Namespace) -> str | None:
    if args.teacher:
        return "distill"
    if args.init:
        return "finetune"
    return "vits14" if args.data else None


def _build_request(args: argparse.Namespace) -> TrainRequest:
    flags = {
        "train.dataset_path": args.data,
        "evaluation.dataset_path": args.val_data,
        "evaluation.masks_path": args.val_masks,
        "train.output_dir": args.output_dir,
        "student.pretrained_weights": args.init,
        "student.keep_heads": args.keep_heads or None,
        "distill.teacher": args.teacher,
        "train.steps": args.steps,
    }
    from_file, from_cli = read_layers(args, flags | data_settings(args))
    superseded = _superseded_keys(from_file, from_cli)
    config = build_config({key: value for key, value in from_file.items() if key not in superseded}, from_cli)
    if not (
        config.student.pretrained_weights or config.distill.teacher
    ):  # which would have a say in the patch size and the channels
        check_image_settings(config)
    return TrainRequest(
        config,
        cli_keys=frozenset(from_cli),
        given=frozenset(from_file | from_cli),
        preset=preset_name(args.config) if args.config else "",
        stop_at=args.stop_at,
        eval_only=args.eval_only,
        accept_changed_data=args.accept_changed_data,
        inherits_config=bool(args.extend and not args.config),
    )


def _superseded_keys(from_file: Settings, from_cli: Settings) -> set[str]:
    """Return the config file's keys that the command line overrules without naming them."""
    superseded = set()
    if from_cli.keys() & {"optim.epochs", "train.OFFICIAL_EPOCH_LENGTH", "train.passes"}:  # other ways to give a length
        superseded |= {"train.steps", "train.passes"}

    # The demo's validation images are clothes, which say nothing about other data.
    data = from_cli.get("train.dataset_path")
    val_data = from_file.get("evaluation.dataset_path")
    has_own_data = data is not None and parse_spec(str(data.value)).kind != "FashionMNIST"
    if has_own_data and val_data is not None and str(val_data.value).startswith("FashionMNIST:"):
        superseded.add("evaluation.dataset_path")
    return superseded


def _most_ranks(config: Config, paused: dict[str, Any] | None, nodes: int) -> int | None:
    """Return how many ranks on each machine a step has work for. Without a fixed global batch there is no limit."""
    if paused:  # A run keeps the batch that it began with.
        global_batch = paused["settings"]["settled"]["train.global_batch_size"]
        return max(1, global_batch // config.train.batch_size_per_gpu // nodes)
    if config.train.global_batch_size is None:
        return None
    return max(1, resolve(config).micro_batches // nodes)


def _default_folder(config_name: str | None, config: Config) -> Path:
    root = parse_spec(config.train.dataset_path).root
    data_name = files.full_path(root).name if root else "fashion_mnist"
    return Path("runs", f"{Path(config_name or 'default').stem}-{data_name}")


if __name__ == "__main__":
    sys.exit(main())
