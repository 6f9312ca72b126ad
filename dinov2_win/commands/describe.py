"""The `describe` command."""

import dataclasses
import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from dinov2_win.commands.datasets import ReadsData, good_class_flag, masks_flag, task_flag
from dinov2_win.config import Config
from dinov2_win.config.flags import REQUIRED, dataset_flag, flag
from dinov2_win.data.datasets.specs import check_output_is_not_a_source, is_bundled
from dinov2_win.data.manifest.account import account_of, announce
from dinov2_win.data.manifest.csv_file import MANIFEST, write_manifest
from dinov2_win.data.manifest.reading import read_for_any_task
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.data.manifest.targets import TwoTasks
from dinov2_win.errors import UserError
from dinov2_win.system import drives, files, outputs
from dinov2_win.system.events import Finished

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DescribeRequest(ReadsData):
    """Show how a dataset is understood: each file's label, mask, group and split, or why it is left out."""

    name = "describe"

    data: str = dataset_flag(REQUIRED, "the images")
    masks: str = masks_flag()
    task: str | None = task_flag()
    good_class: str | None = good_class_flag()
    output: str | None = flag(None, "write a row for each file; that table is valid --data", metavar="FILE.csv")

    def run(self) -> Finished:
        config = self.given().config
        path = files.writable_file(self.output, (".csv",)) if self.output else None
        if path:
            check_output_is_not_a_source(str(path), self.data)
            outputs.check_replaceable(path, MANIFEST)
            if is_bundled(self.data):
                raise UserError("The bundled images are not files, so no manifest can name them. Leave out --output.")

        seconds = config.data.wait_seconds
        with outputs.guarded(path.parent, seconds) if path else nullcontext(), drives.waiting_for_data(seconds):
            return self._describe(config, path)

    def _describe(self, config: Config, path: Path | None) -> Finished:
        channels = config.student.in_chans
        request = DataRequest(self.data, config.data, Purpose.DESCRIPTION, channels, holds_out=True)
        manifest = read_for_any_task(dataclasses.replace(request, masks=self.masks, output=path))
        parts = {
            "Training data": (manifest.is_learned, "training"),
            "Validation data": (manifest.is_scored, manifest.scored_part),
        }
        images = {
            heading: manifest.images(which.nonzero()[0], config.data, channels, part, is_scored=True)
            for heading, (which, part) in parts.items()
            if which.any()
        }
        account = account_of(manifest, images, channels)
        announce(account)
        facts = {
            "task": manifest.task,
            "is_split_by_us": manifest.is_split_by_us,
            "account": account,
            "doubt": files.plain(manifest.task_doubt or ""),
            "has_two_tasks": isinstance(manifest.task_doubt, TwoTasks),
            "label_columns": [title for origin in manifest.origins.get("label", []) for title in origin.titles],
        }
        if not path:
            return Finished(facts=facts)
        with outputs.claimed(path, MANIFEST):
            write_manifest(manifest, path)
        log.info("Wrote %s. Correct whatever is wrong in it, and give it as --data.", path)
        return Finished(files.plain(path), facts=facts)
