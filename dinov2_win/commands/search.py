"""The `search` command."""

from contextlib import nullcontext
from dataclasses import dataclass

from dinov2_win.commands.base import batch_size_flag, image_size_flag, output_dir_flag, weights_flag
from dinov2_win.commands.datasets import ReadsData, check_data
from dinov2_win.commands.launching import OnDevices
from dinov2_win.config.flags import REQUIRED, dataset_flag, flag, whole_number
from dinov2_win.data.manifest.request import DataRequest
from dinov2_win.launch.launcher import launch
from dinov2_win.storage import findings
from dinov2_win.storage.locate import locate_weights
from dinov2_win.system import files, outputs
from dinov2_win.system.events import Finished


@dataclass(frozen=True, kw_only=True)
class SearchRequest(ReadsData, OnDevices):
    """Find the images that are most like a given one."""

    name = "search"

    data: str = dataset_flag(REQUIRED, "the images to search, in all splits")
    query: str = dataset_flag(REQUIRED, "the image to look for; may repeat, or be a folder of up to 100")
    weights: str = weights_flag("dinov2_vits14")
    top: int = flag(20, "how many to list for each", parse=whole_number(1, 10_000), metavar="N")
    output_dir: str | None = output_dir_flag(None, "also write them as a table, and as a report with pictures")
    image_size: int | None = image_size_flag()
    batch_size: int | None = batch_size_flag()

    def run(self) -> Finished:
        given = self.given()
        options = self.launch_options(given.config)
        check_data(DataRequest(self.data, given.config.data, val_data=self.query))
        locate_weights(self.weights)  # Any download happens here, since in a rank it would look like a hang.
        folder = files.writable_folder(self.output_dir) if self.output_dir else None
        if folder:
            findings.check_replaceable(folder, findings.OF_SEARCH)
        with outputs.guarded(folder, given.config.data.wait_seconds) if folder else nullcontext():
            launch("dinov2_win.commands.searching:search", self, given, folder, options=options)
        return Finished(files.plain(folder) if folder else None)
