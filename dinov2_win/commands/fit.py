"""The `fit` command."""

import dataclasses
import functools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dinov2_win.commands.base import WEIGHTS, batch_size_flag, image_size_flag, output_dir_flag, weights_flag
from dinov2_win.commands.datasets import ReadsData, check_data, good_class_flag, masks_flag, task_flag
from dinov2_win.commands.launching import OnDevices
from dinov2_win.commands.train import finished, most_ranks, train_in_folder
from dinov2_win.config import Config, build_config, with_values
from dinov2_win.config.flags import REQUIRED, dataset_flag, flag, whole_number
from dinov2_win.config.inheritance import Given
from dinov2_win.config.loading import Settings, preset_name
from dinov2_win.data.datasets.specs import is_same_dataset
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.data.manifest.targets import ANOMALY
from dinov2_win.errors import UserError
from dinov2_win.launch.launcher import launch
from dinov2_win.storage.checkpoints import newest_state
from dinov2_win.storage.evaluation_folder import FINE_TUNING
from dinov2_win.storage.locate import locate_weights
from dinov2_win.storage.run_folder import CHECKPOINTS
from dinov2_win.system import files, logs, outputs
from dinov2_win.system.events import Finished
from dinov2_win.training.start.run_data import Ending, RunData, RunRequest

log = logging.getLogger(__name__)

NO_BASELINE = "none"
_PRESET = "supervised"


@dataclass(frozen=True, kw_only=True)
class FitRequest(ReadsData, OnDevices):
    """Make the best model for some labels: classes, tags, a number, masks, or good images alone."""

    name = "fit"

    data: str = dataset_flag(REQUIRED, "labeled images; unless they have splits, a fifth of them is held out")
    val_data: str = dataset_flag("", "the images to be scored on, if they are another dataset")
    masks: str = masks_flag()
    weights: str = weights_flag("dinov2_vits14")
    output_dir: str = output_dir_flag(REQUIRED, "for the model, its scores and its report")
    task: str | None = task_flag()
    good_class: str | None = good_class_flag()
    baseline: str | None = flag(
        None, "also fit on these, or none (default: the released model that --weights came from)", metavar=WEIGHTS
    )
    image_size: int | None = image_size_flag("the size stored with the weights, or 448 for anomalies")
    batch_size: int | None = batch_size_flag()
    test: bool = flag(False, "also score the data's own test split")
    train_backbone: bool = flag(False, "then fine-tune the whole model, and keep it if it is better; a repeat resumes")
    steps: int | None = flag(
        None, "the fine-tuning's length (default: 20 passes)", parse=whole_number(), metavar="N", setting="train.steps"
    )
    stop_at: int | None = flag(None, "pause the fine-tuning there", parse=whole_number(), metavar="STEP")
    no_resume: bool = flag(False, "move an earlier fine-tuning in the output folder aside, and start afresh")

    def run(self) -> Finished:
        given = self.given()
        options = self.launch_options(given.config)
        given = self._with_settled_task(given)
        baseline = None if self.baseline == NO_BASELINE else self.baseline
        for name in filter(None, [self.weights, baseline]):
            locate_weights(name)  # Any download happens here, since in a rank it would look like a hang.
        folder = files.writable_folder(self.output_dir)
        with outputs.guarded(folder, given.config.data.wait_seconds):
            start = None
            if self.train_backbone:
                prepared = launch("dinov2_win.commands.fitting:prepare", self, given, folder, options=options)
                start, settings, data = prepared[0]
                ending = self._fine_tune(settings, data, folder / FINE_TUNING)
                if ending is not Ending.COMPLETE:
                    return finished(folder, ending)
            launch("dinov2_win.commands.fitting:fit", self, given, folder, start, options=options)
        return Finished(files.plain(folder))

    def data_request(self, config: Config) -> DataRequest:
        """Return what is asked of the data."""
        val_data = "" if self.val_data and is_same_dataset(self.data, self.val_data) else self.val_data
        request = DataRequest(self.data, config.data, Purpose.SCORE, val_data=val_data, holds_out=not val_data)
        val_masks = self.masks if val_data else ""
        output = files.full_path(self.output_dir)
        request = dataclasses.replace(request, masks=self.masks, val_masks=val_masks, output=output)
        return request.for_task(config.data.task or "auto")

    def _with_settled_task(self, given: Given) -> Given:
        """Find the task, and refuse labels that cannot serve it, before the ranks take seconds to start."""
        for name in ("steps", "stop_at", "no_resume"):
            if name in self.values() and not self.train_backbone:
                log.warning("%s has no effect without --train-backbone.", self.flags()[name].spellings[0])
        check_data(DataRequest(self.data, given.config.data, val_data=self.val_data, masks=self.masks), False)
        with logs.silenced():
            manifest = read_manifest(self.data_request(given.config))
        task = manifest.task
        if task == ANOMALY and self.train_backbone:
            raise UserError("Good images alone give a backbone nothing to learn. Leave out --train-backbone.")
        return given._replace(config=with_values(given.config, {"data.task": task}))

    def _tuning_layers(self) -> tuple[Settings, Settings]:
        """Any config lies over the preset for fine-tuning. Other presets are for learning without labels."""
        from_file, typed = self.layers()
        if self.config and preset_name(self.config) not in ("", _PRESET):
            log.info("Of %s, fine-tuning takes only the `adapt` settings.", self.config)
            from_file = {key: own for key, own in from_file.items() if key.startswith("adapt.")}
        from_preset, _ = dataclasses.replace(self, config=_PRESET).layers()
        return from_preset | from_file, typed

    def _fine_tune(self, settings: dict[str, Any], data: DataRequest, folder: Path) -> Ending:
        """Start or resume the run, with the `settings` that follow from its start."""
        from_file, typed = self._tuning_layers()
        fixed = {"train.dataset_path": self.data, "train.method": _PRESET}
        config = with_values(build_config(from_file, typed), settings | fixed)
        request = RunRequest(
            config,
            cli_keys=frozenset(typed),
            given=frozenset(from_file | typed | settings),
            preset=preset_name(self.config or _PRESET),
            stop_at=self.stop_at,
            open_data=functools.partial(RunData.for_fine_tuning, data),
        )
        paused = None if self.no_resume else newest_state(folder / CHECKPOINTS)
        options = self.launch_options(config, most_ranks(config, paused, nodes=1))
        return train_in_folder(request, files.writable_folder(folder), options, resume=not self.no_resume)
