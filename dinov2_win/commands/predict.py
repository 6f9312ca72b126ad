"""The `predict` command."""

from dataclasses import dataclass

from dinov2_win.commands.base import batch_size_flag
from dinov2_win.commands.datasets import ReadsData, check_data
from dinov2_win.commands.launching import OnDevices
from dinov2_win.config.flags import REQUIRED, dataset_flag, flag
from dinov2_win.data.datasets.specs import check_output_is_not_a_source
from dinov2_win.data.manifest.request import DataRequest
from dinov2_win.errors import UserError
from dinov2_win.inference.output_kinds import PREDICTIONS, PREDICTIONS_FILE
from dinov2_win.launch.launcher import launch
from dinov2_win.storage.evaluation_folder import locate_predictor
from dinov2_win.system import files, outputs
from dinov2_win.system.events import Finished


@dataclass(frozen=True, kw_only=True)
class PredictRequest(ReadsData, OnDevices):
    """Label new images, or write their masks, with the model that `fit` or `evaluate` has made."""

    name = "predict"

    model: str = flag(REQUIRED, "the --output-dir of `fit` or `evaluate`, or a predictor file from it", metavar="DIR")
    data: str = dataset_flag(REQUIRED, "the images, in all splits")
    output: str = flag(REQUIRED, "the table of labels, or a folder for masks or heat maps", metavar="FILE.csv|DIR")
    batch_size: int | None = batch_size_flag()

    def run(self) -> Finished:
        given = self.given()
        options = self.launch_options(given.config)
        check_data(DataRequest(self.data, given.config.data))
        check_output_is_not_a_source(self.output, self.data)
        output = files.full_path(self.output)
        if output.suffix.lower() in (".xlsx", ".json", ".txt", ".npz", ".png"):
            raise UserError(f"--output takes a .csv file or a folder, and not {self.output}.")
        table = output if output.suffix.lower() == ".csv" else output / PREDICTIONS_FILE
        outputs.check_replaceable(table, PREDICTIONS)
        arguments = (locate_predictor(self.model), self.data, given, self.batch_size, output, table)
        with outputs.guarded(files.writable_folder(table.parent), given.config.data.wait_seconds):
            launch("dinov2_win.inference.prediction:write_predictions", *arguments, options=options)
        return Finished(files.plain(table))
