"""The `train` command."""

import dataclasses
import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dinov2_win.commands.base import output_dir_flag
from dinov2_win.commands.datasets import check_data
from dinov2_win.commands.launching import OnMachines
from dinov2_win.commands.startup import INTERRUPTED
from dinov2_win.config import Config, build_config, resolve, with_values
from dinov2_win.config.flags import Form, dataset_flag, flag, whole_number
from dinov2_win.config.loading import Settings, preset_name
from dinov2_win.config.validation import check_image_settings, check_method_settings, check_normalization_scale
from dinov2_win.data.datasets.specs import parse_spec
from dinov2_win.errors import UserError
from dinov2_win.launch import slurm
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch
from dinov2_win.storage.checkpoints import newest_state, saved_folders
from dinov2_win.storage.locate import locate_weights
from dinov2_win.storage.run_folder import CHECKPOINTS, START_AFRESH, claimed, written_config
from dinov2_win.storage.run_status import note_run
from dinov2_win.system import drives, extras, files
from dinov2_win.system.events import Finished
from dinov2_win.training.start.run_data import Ending, RunRequest, data_request, validates_on_its_data

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainRequest(OnMachines):
    """Train a DINOv2 backbone on a folder of images. Running the same command again resumes.

    The default --config is distill with --teacher, finetune with --init, or else vits14.
    """

    name = "train"

    # Second spellings are those of the original DINOv2.
    data: str | None = dataset_flag(
        None,
        "the images; without them, a short trial is run",
        "--data",
        "--train-dataset",
        setting="train.dataset_path",
    )
    val_data: str | None = dataset_flag(
        None,
        "labeled images to score the model by (default: the validation split of --data); --data itself is split",
        "--val-data",
        "--val-dataset",
        setting="evaluation.dataset_path",
    )
    val_masks: str | None = dataset_flag(
        None, "the segmentation masks of --val-data, to follow the mIoU by", setting="evaluation.masks_path"
    )
    output_dir: str | None = output_dir_flag(
        None, "the run's folder (default: runs/<config>-<data folder>)", setting="train.output_dir"
    )
    init: str | None = flag(
        None,
        "continue from these, such as dinov2_vits14",
        "--init",
        "--pretrained-weights",
        metavar="WEIGHTS",
        setting="student.pretrained_weights",
    )
    keep_heads: bool = flag(False, "also continue from the heads of --init", setting="student.keep_heads")
    teacher: str | None = flag(None, "distill this frozen model", metavar="WEIGHTS", setting="distill.teacher")
    extend: str | None = flag(
        None, "go on from a finished run's settings, weights and heads, in a new run", metavar="RUN"
    )
    steps: int | None = flag(
        None, "the run's length; every warm-up scales with it", parse=whole_number(), metavar="N", setting="train.steps"
    )
    stop_at: int | None = flag(
        None, "pause there with a checkpoint, leaving the schedules alone", parse=whole_number(), metavar="STEP"
    )
    no_resume: bool = flag(False, "move an earlier run in the output folder aside, and start afresh")
    accept_changed_data: bool = flag(False, "resume although images were added, removed or altered")
    eval_only: bool = flag(False, "export the teacher and exit")
    eval: str | None = flag(None, "", form=Form.OPTIONAL_VALUE)  # The original takes it, to no effect.

    def run(self) -> Finished:
        expanded = self._with_extension_spelled_out() if self.extend else self._with_a_preset()
        request = expanded._for_the_ranks()
        config = request.config
        asked_folder = Path(config.train.output_dir or _default_folder(expanded.config, config))
        paused = None if self.no_resume else newest_state(files.full_path(asked_folder) / CHECKPOINTS)
        options = self.launch_options(config, most_ranks(config, paused, self.machines))

        if not (parse_spec(config.train.dataset_path).has_images or request.inherits_config):
            if self.data is not None or self.slurm:
                raise UserError("The dataset names no folder. Give --data FOLDER.")
            _check_initial_weights(request)
            launch("dinov2_win.training.trial:run_trial", request, options=options)
            return Finished()

        if not request.inherits_config:
            _check_inputs(config, is_new=options.leads and not paused)
        folder = files.writable_folder(asked_folder)
        if self.slurm:
            _check_start(request, folder, resume=not self.no_resume)
            if self.no_resume:
                files.write_atomically(folder / START_AFRESH, "")
            self.submit(folder, [config.train.dataset_path, config.evaluation.dataset_path], config.data)
            return Finished(files.plain(folder))
        # Slurm repeats the command line of a job that it requeues, and --no-resume is meant to act only once.
        has_started_afresh = slurm.was_requeued() and not (folder / START_AFRESH).exists()
        note_run(folder)
        ending = train_in_folder(request, folder, options, resume=not self.no_resume or has_started_afresh)
        return finished(folder, ending)

    def checked(self) -> RunRequest:
        """Refuse the mistakes in a run that will be started later. Return what its ranks would get."""
        request = self._with_a_preset()._for_the_ranks()
        _check_inputs(request.config, is_new=True)
        _check_initial_weights(request)
        return request

    def _with_a_preset(self) -> Self:
        by_flag = {"distill": self.teacher, "finetune": self.init, "vits14": self.data}
        usual = next((preset for preset, value in by_flag.items() if value), None)
        return dataclasses.replace(self, config=self.config or usual)

    def _with_extension_spelled_out(self) -> Self:
        """Turn `--extend RUN` into the options that it stands for."""
        if self.init or self.config:
            raise UserError("--extend takes the config and the weights from its run. Leave out --config and --init.")
        run = files.full_path(self.extend or "")
        output_dir = self.output_dir or files.plain(run.with_name(f"{run.name}-extended"))
        if files.full_path(output_dir) == run:
            raise UserError(f"An extension is a new run, which leaves {run} as it is. Choose another --output-dir.")
        written = written_config(run)
        if self.leads and not written:  # Any other machine gets the settings from the first.
            raise UserError(f"{run} is not the folder of a run: it has no config.yaml that `train` wrote.")
        config = str(written) if written else None
        overrides = [*_settings_to_extend(run), *self.overrides]
        return dataclasses.replace(
            self, config=config, init=files.plain(run), overrides=overrides, output_dir=output_dir
        )

    def _for_the_ranks(self) -> RunRequest:
        from_file, from_cli = self.layers()
        superseded = _superseded_keys(from_file, from_cli)
        config = build_config({key: value for key, value in from_file.items() if key not in superseded}, from_cli)
        if not config.weights_to_read:  # which would have a say in the patch size and the channels
            check_image_settings(config)
        return RunRequest(
            config,
            cli_keys=frozenset(from_cli),
            given=frozenset(from_file | from_cli),
            preset=preset_name(self.config) if self.config else "",
            stop_at=self.stop_at,
            eval_only=self.eval_only,
            accept_changed_data=self.accept_changed_data,
            inherits_config=bool(self.extend and not self.config),
        )


def train_in_folder(request: RunRequest, folder: Path, options: Launch, resume: bool) -> Ending:
    """Start or resume the run in `folder`, and wait for it."""
    config = with_values(request.config, {"train.output_dir": files.plain(folder)})
    request = dataclasses.replace(request, config=config)
    with ExitStack() as held:
        if options.leads:  # Otherwise the run's files are on another machine, or belong to another process.
            _check_start(request, folder, resume)
            marker = held.enter_context(claimed(folder, resume, needed=config.weights_to_read))
            held.enter_context(drives.guarding(marker, config.data.wait_seconds))
        return max(launch("dinov2_win.training.trainer:train", request, options=options, saves_on_interrupt=True))


def finished(folder: Path, ending: Ending) -> Finished:
    """Return the last event of a command whose run has ended so."""
    exit_code = INTERRUPTED if ending is Ending.INTERRUPTED else 0
    return Finished(files.plain(folder), exit_code, is_paused=ending is not Ending.COMPLETE)


def _check_inputs(config: Config, is_new: bool) -> None:
    evaluation = config.evaluation
    if evaluation.masks_path and not evaluation.dataset_path:
        raise UserError("--val-masks needs --val-data, the images that the masks belong to.")
    if evaluation.best_by == "miou" and not evaluation.masks_path:
        raise UserError("evaluation.best_by=miou needs --val-masks.")
    check_data(data_request(config, validates_on_its_data(config)), reads_tables=is_new)
    if config.train.wandb_project:
        extras.require("train.wandb_project", "wandb")
    if config.train.mlflow_experiment:
        extras.require("train.mlflow_experiment", "mlflow")


def _check_start(request: RunRequest, folder: Path, resume: bool) -> None:
    """Refuse a run that has neither a checkpoint to resume from nor what a new run needs."""
    if resume and saved_folders(folder / CHECKPOINTS):
        return
    if request.eval_only and not request.config.student.pretrained_weights:
        raise UserError(f"--eval-only needs a checkpoint to export, or --init, and {folder} offers none.")
    _check_initial_weights(request)


def _check_initial_weights(request: RunRequest) -> None:
    """Refuse a new run that lacks the weights it needs, and fetch the others. In a rank that would look like a hang."""
    config = request.config
    init = config.student.pretrained_weights
    check_normalization_scale(config)
    if config.student.keep_heads and not init:
        raise UserError("This run continues from another, with its heads. Give that one as --init RUN.")
    check_method_settings(config, request.preset)
    if not init and not config.adapt.trains_everything:
        log.warning("Without --init, the weights that `adapt` freezes stay random.")
    for name in config.weights_to_read:
        locate_weights(name)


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


def most_ranks(config: Config, paused: dict[str, Any] | None, nodes: int) -> int | None:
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
