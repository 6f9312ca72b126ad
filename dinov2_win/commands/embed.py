"""The `embed` command."""

from dataclasses import dataclass

from dinov2_win.commands.base import batch_size_flag, image_size_flag, weights_flag
from dinov2_win.commands.datasets import ReadsData, check_data
from dinov2_win.commands.launching import OnDevices
from dinov2_win.config.flags import REQUIRED, dataset_flag, flag
from dinov2_win.data.datasets.specs import check_output_is_not_a_source
from dinov2_win.data.manifest.request import DataRequest
from dinov2_win.inference.output_kinds import FEATURES
from dinov2_win.launch.launcher import launch
from dinov2_win.storage.locate import locate_weights
from dinov2_win.system import files, outputs
from dinov2_win.system.events import Finished


@dataclass(frozen=True, kw_only=True)
class EmbedRequest(ReadsData, OnDevices):
    """Write the features of images to a NumPy or CSV file."""

    name = "embed"

    weights: str = weights_flag()
    data: str = dataset_flag(REQUIRED, "the images, in all splits")
    output: str = flag(REQUIRED, "the .npz or .csv file to write", metavar="FILE")
    patches: bool = flag(False, "also write each patch's features, to a .npz file")
    image_size: int | None = image_size_flag()
    batch_size: int | None = batch_size_flag()

    def run(self) -> Finished:
        given = self.given()
        options = self.launch_options(given.config)
        check_data(DataRequest(self.data, given.config.data))
        path = files.writable_file(self.output, (".npz",) if self.patches else (".npz", ".csv"))
        check_output_is_not_a_source(self.output, self.data)
        outputs.check_replaceable(path, FEATURES)
        with outputs.guarded(path.parent, given.config.data.wait_seconds):
            locate_weights(self.weights)  # Any download happens here, since in a rank it would look like a hang.
            arguments = (self.weights, self.data, given, self.batch_size, self.patches, path)
            launch("dinov2_win.inference.embedding:write_embeddings", *arguments, options=options)
        return Finished(files.plain(path))
