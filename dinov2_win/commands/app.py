"""The `app` command."""

import importlib
from dataclasses import dataclass

from dinov2_win.commands.launching import OnDevices
from dinov2_win.config.flags import flag, whole_number
from dinov2_win.errors import UserError
from dinov2_win.system.events import Finished


@dataclass(frozen=True, kw_only=True)
class AppRequest(OnDevices):
    """Open a page in the browser, which leads from a folder of images to an exported model.

    The options on devices, and any key=value settings, go to each job that the page starts.
    """

    name = "app"

    port: int | None = flag(
        None,
        "the port, on this computer alone (default: 8642, or a free one)",
        parse=whole_number(0, 65535),
        metavar="N",
    )
    workspace: str = flag("~/dinov2_win_work", "the folder for labels, runs and models", metavar="DIR")
    no_browser: bool = flag(False, "only print the page's address")

    def run(self) -> Finished:
        if self.config:
            raise UserError("The page chooses each job's preset. Give any settings as key=value.")
        self.launch_options(self.given().config)  # A mistake shows now, and not in every job.
        # The page is a client of the commands, so it lies above them, and goes by its name.
        importlib.import_module("dinov2_win.web.server").serve(self)
        return Finished()
