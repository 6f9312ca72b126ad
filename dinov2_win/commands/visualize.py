"""The `visualize` command."""

import dataclasses
import os
from dataclasses import dataclass

from dinov2_win.commands.base import weights_flag
from dinov2_win.commands.datasets import ReadsData
from dinov2_win.commands.launching import device_flag
from dinov2_win.config.flags import REQUIRED, Form, dataset_flag, flag, whole_number
from dinov2_win.distributed.placement import Connection
from dinov2_win.errors import UserError
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch
from dinov2_win.reports.image_grids import PICTURE
from dinov2_win.storage.locate import locate_weights
from dinov2_win.system import files, outputs
from dinov2_win.system.events import Finished


@dataclass(frozen=True, kw_only=True)
class VisualizeRequest(ReadsData):
    """Draw a backbone's patch features (pca) or attention, or the crops and masks that training sees."""

    name = "visualize"

    kind: str = flag(
        REQUIRED,
        "pca gives parts with similar features similar colours; attention shows where the model looks; "
        "crops shows what training with --config makes of each image, and needs no weights",
        form=Form.WORD,
        choices=("pca", "attention", "crops"),
    )
    weights: str = weights_flag("")
    data: str | None = dataset_flag(None, "the images (default: the config's training images)")
    output: str | None = flag(None, "the .png or .jpg file to write (default: <kind>.png)", metavar="FILE")
    output_dir: str = flag("", "the folder for that file (default: the current one)", metavar="DIR")
    count: int = flag(6, "how many images to take from a folder", parse=whole_number(1, 256), metavar="N")
    image_size: int | None = flag(
        None,
        "for pca and attention: resize each image to about N x N pixels in area; more gives finer maps "
        "(default: twice the size stored with the weights)",
        parse=whole_number(1, 2048),
        metavar="N",
    )
    device: str = device_flag()

    def run(self) -> Finished:
        if self.kind != "crops" and not self.weights:
            raise UserError(f"{self.kind} needs --weights.")
        given = dataclasses.replace(self, config=self.config or ("vits14" if self.kind == "crops" else None)).given()
        data = self.data or given.config.train.dataset_path
        if not data:
            raise UserError(f"{self.kind} needs --data.")
        path = files.writable_file(
            os.path.join(self.output_dir, self.output or f"{self.kind}.png"), (".png", ".jpg", ".jpeg")
        )
        outputs.check_replaceable(path, PICTURE)
        connection = Connection(self.device, wait_seconds=given.config.data.wait_seconds)
        options = Launch(connection=connection, chooses_cards=True)
        with outputs.guarded(path.parent, given.config.data.wait_seconds):
            if self.weights:
                locate_weights(self.weights)  # Any download happens here, since in a rank it would look like a hang.
            arguments = (self.kind, self.weights, data, given, self.count, self.image_size, path)
            launch("dinov2_win.reports.drawing:draw", *arguments, options=options)
        return Finished(files.plain(path))
