"""The `compare` command."""

import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dinov2_win.commands.base import batch_size_flag, image_size_flag, output_dir_flag
from dinov2_win.commands.datasets import ReadsData, check_data, task_flag
from dinov2_win.commands.launching import OnDevices
from dinov2_win.commands.spelling import from_words, split_words
from dinov2_win.commands.train import TrainRequest
from dinov2_win.config.flags import Form, dataset_flag, flag, whole_number
from dinov2_win.config.inheritance import Given
from dinov2_win.data.manifest.csv_file import MANIFEST, write_manifest
from dinov2_win.data.manifest.manifest import NONE
from dinov2_win.data.manifest.reading import read_for_scoring
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.data.manifest.targets import CLASSIFY
from dinov2_win.distributed.placement import Connection
from dinov2_win.errors import RunError, UserError
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch
from dinov2_win.storage import findings
from dinov2_win.storage.run_status import RunStatus
from dinov2_win.system import files, outputs
from dinov2_win.system.events import Finished

log = logging.getLogger(__name__)

_SETTING = re.compile(r"[\w.]+=.*", re.DOTALL)
_RECIPE_NAME = re.compile(r"\w([\w .+=,-]{0,58}\w)?")
_SPLIT_TABLE = "held_out.csv"
_NOT_FOR_RECIPES = ("output_dir", "extend", "slurm", "eval_only", "nnodes")


class Contender(NamedTuple):
    """A run to be compared."""

    name: str
    folder: Path
    recipe: str = ""  # if it is one of that recipe's seeds
    failure: str = ""  # if its training has failed


@dataclass(frozen=True, kw_only=True)
class CompareRequest(ReadsData, OnDevices):
    """Set runs side by side: the settings that differ, their curves, and paired scores. It can train them first."""

    name = "compare"

    runs: Sequence[str] = flag((), "the folders of runs, and any key=value settings", form=Form.WORDS, metavar="RUN")
    overrides: Sequence[str] = flag((), "", form=Form.LIST)  # On a command line, they stand among the runs.
    data: str = dataset_flag("", "the labeled images to score on, and to train recipes on (default: the runs' own)")
    val_data: str = dataset_flag("", "the images to be scored on, if they are another dataset")
    task: str | None = task_flag()
    recipes: Sequence[Sequence[str]] = flag(
        (), 'first train this, such as: low "optim.base_lr=0.001"; may repeat', "--recipe", form=Form.PAIRS
    )
    common: str = flag("", 'what `train` gets for all recipes, such as "--init dinov2_vits14"', metavar="ARGUMENTS")
    seeds: int = flag(1, "how often to train each recipe", parse=whole_number(1, 20), metavar="N")
    output_dir: str = output_dir_flag("runs/compare", "for the report, and for the recipes' runs")
    image_size: int | None = image_size_flag("each run's own")
    batch_size: int | None = batch_size_flag()

    def run(self) -> Finished:
        settings = [word for word in self.runs if _SETTING.fullmatch(word) and not os.path.isdir(word)]
        runs = [word for word in self.runs if word not in settings]
        return dataclasses.replace(self, runs=runs, overrides=[*self.overrides, *settings])._compare()

    def _compare(self) -> Finished:
        if not self.runs and not self.recipes:
            raise UserError("Give the folders of some runs, or --recipe NAME SETTINGS.")
        given = self.given()
        statuses = [RunStatus.of(folder) for folder in dict.fromkeys(map(files.full_path, self.runs))]
        contenders = _named([status.folder for status in statuses])
        data = self._data_request(given, statuses)
        trainings = self._trainings(data)
        folder = files.writable_folder(self.output_dir)
        findings.check_replaceable(folder, findings.OF_COMPARE)
        with outputs.guarded(folder, given.config.data.wait_seconds):
            return self._train_and_score(given, contenders, trainings, data, folder)

    def _train_and_score(
        self,
        given: Given,
        contenders: list[Contender],
        trainings: dict[Contender, TrainRequest],
        data: DataRequest,
        folder: Path,
    ) -> Finished:
        _check_all(trainings)
        for contender, training in trainings.items():
            log.info("Training %s.", contender.name)
            try:
                end = training.start()
            except RunError as error:
                log.warning("%s has failed, and the others go on: %s", contender.name, error)
                contenders.append(contender._replace(failure=files.plain(error)))
                continue
            if end.exit_code:
                return dataclasses.replace(end, output=files.plain(folder))
            contenders.append(contender)
        if all(contender.failure for contender in contenders):
            raise RunError("Every recipe has failed, so there is nothing to compare.")
        options = self.launch_options(given.config)
        launch("dinov2_win.commands.comparing:compare", self, given, contenders, data, folder, options=options)
        return Finished(files.plain(folder))

    def _data_request(self, given: Given, statuses: list[RunStatus]) -> DataRequest:
        """Without --data, the runs are scored on what all of them were given."""
        data, val_data, settings = self.data, self.val_data, given.config.data
        if not data and self.recipes:
            raise UserError("--recipe needs --data, the images to train on.")
        if not data:
            own = {
                (
                    status.located(status.config.train.dataset_path),
                    status.located(status.config.evaluation.dataset_path),
                )
                for status in statuses
            }
            if len(own) > 1:
                raise UserError(
                    "These runs had different data. Give the labeled images to score them all on, as --data."
                )
            data, own_val_data = own.pop()
            val_data = val_data or own_val_data
            typed = {key.removeprefix("data.") for key in given.keys if key.startswith("data.")}
            settings = dataclasses.replace(statuses[0].config.data, **{key: getattr(settings, key) for key in typed})
        request = DataRequest(data, settings, Purpose.SCORE, val_data=val_data, output=files.full_path(self.output_dir))
        try:
            check_data(DataRequest(data, settings, val_data=val_data), reads_tables=False)
        except UserError as error:
            raise error if self.data else UserError(f"{error} Give the images to score on, as --data.") from None
        return request

    def _trainings(self, data: DataRequest) -> dict[Contender, TrainRequest]:
        """Return the request for each seed of each recipe."""
        names = [name for name, _ in self.recipes]
        if len({name.casefold() for name in names}) < len(names):
            raise UserError("Each --recipe needs a name of its own.")
        if unfit := [name for name in names if not _RECIPE_NAME.fullmatch(name)]:
            raise UserError(f"The recipe {unfit[0]!r} cannot name a folder. Use up to 60 letters, digits, - and _.")
        shared = self._for_every_training(data) if names else {}

        trainings = {}
        for name, arguments in self.recipes:
            try:
                asked = from_words(TrainRequest, [*split_words(self.common), *split_words(arguments)])
                first_seed = asked.given().config.train.seed
            except UserError as error:
                raise UserError(f"The recipe {name}: {error}") from None
            if forbidden := [own for own in _NOT_FOR_RECIPES if own in asked.values()]:
                raise UserError(f"The recipe {name} cannot have {asked.flags()[forbidden[0]].spellings[0]}.")
            for seed in range(first_seed, first_seed + self.seeds):
                folder = files.full_path(self.output_dir) / name / f"seed{seed}"
                overrides = [*self.overrides, *asked.overrides, f"train.seed={seed}"]
                values = shared | asked.values() | {"overrides": overrides, "output_dir": files.plain(folder)}
                title = f"{name}, seed {seed}" if self.seeds > 1 else name
                trainings[Contender(title, folder, name)] = TrainRequest.of(values)
        return trainings

    def _for_every_training(self, data: DataRequest) -> dict[str, object]:
        """A recipe takes the options on the data and the devices, and holds out the images that it is scored on."""
        own = ("overrides", "image_size", "batch_size")
        shared = {
            name: value for name, value in self.values().items() if name in TrainRequest.flags() and name not in own
        }
        scored = dataclasses.replace(data, data=data.val_data or data.data, val_data="", holds_out=not data.val_data)
        manifest = read_for_scoring(scored)
        if manifest.task == CLASSIFY:
            return shared | {"val_data": scored.data}

        # Only classes can score a run as it goes. With other labels, a table tells it which images to leave alone.
        shared.pop("val_data", None)
        if not manifest.is_split_by_us:
            return shared | {"label_column": NONE}
        table = files.writable_folder(self.output_dir) / _SPLIT_TABLE
        with outputs.claimed(table, MANIFEST):
            write_manifest(manifest, table)
        on_devices = {name: value for name, value in shared.items() if name in OnDevices.flags()}
        return on_devices | {"data": files.plain(table), "label_column": NONE}


def _check_all(trainings: dict[Contender, TrainRequest]) -> None:
    """Refuse a mistake in any recipe before the first has taken hours."""
    checked = {}
    for contender, training in trainings.items():
        if contender.recipe not in checked:
            try:
                checked[contender.recipe] = training.checked()
            except UserError as error:
                raise UserError(f"The recipe {contender.recipe}: {error}") from None
    if checked:
        launch("dinov2_win.commands.comparing:check_recipes", checked, options=Launch(connection=Connection("cpu")))


def _named(folders: list[Path]) -> list[Contender]:
    """Call each run by as many of its last folders as tell all apart."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [Contender(files.plain("/".join(folder.parts[-depth:])), folder) for folder in folders]
