"""The `audit` command."""

from dataclasses import dataclass

from dinov2_win.commands.base import batch_size_flag, image_size_flag, output_dir_flag, weights_flag
from dinov2_win.commands.datasets import ReadsData, check_data, task_flag
from dinov2_win.commands.launching import OnDevices
from dinov2_win.config.flags import REQUIRED, dataset_flag, flag, whole_number
from dinov2_win.data.manifest.request import DataRequest
from dinov2_win.launch.launcher import launch
from dinov2_win.storage import findings
from dinov2_win.storage.locate import locate_weights
from dinov2_win.system import files, outputs
from dinov2_win.system.events import Finished


@dataclass(frozen=True, kw_only=True)
class AuditRequest(ReadsData, OnDevices):
    """Rank near-duplicates, suspect labels, strays, and the images to label next. No image is changed."""

    name = "audit"

    data: str = dataset_flag(REQUIRED, "the images, in all splits, with any labels")
    val_data: str = dataset_flag("", "the validation images, if they are another dataset")
    weights: str = weights_flag("dinov2_vits14")
    output_dir: str = output_dir_flag(REQUIRED, "for the four tables and the report")
    task: str | None = task_flag()
    suggestions: int = flag(100, "how many images to suggest for labeling", parse=whole_number(0, 1000), metavar="N")
    image_size: int | None = image_size_flag()
    batch_size: int | None = batch_size_flag()

    def run(self) -> Finished:
        given = self.given()
        options = self.launch_options(given.config)
        check_data(DataRequest(self.data, given.config.data, val_data=self.val_data))
        locate_weights(self.weights)  # Any download happens here, since in a rank it would look like a hang.
        folder = files.writable_folder(self.output_dir)
        findings.check_replaceable(folder, findings.OF_AUDIT)
        with outputs.guarded(folder, given.config.data.wait_seconds):
            summaries, *_ = launch("dinov2_win.commands.auditing:audit", self, given, folder, options=options)
        return Finished(files.plain(folder), facts={"summaries": summaries})
