"""An evaluation's output folder. The usual names hold the latest results, and nothing earlier is overwritten.

This module does not import torch.
"""

import json
import logging
from pathlib import Path
from typing import Any

from dinov2_win.errors import UserError
from dinov2_win.system import files

log = logging.getLogger(__name__)

VERSION = 1
LATEST_FILE = "results.json"


class ResultFiles:
    """The files of one protocol, which outlast those of other protocols in the same folder."""

    def __init__(self, folder: Path, protocol: str) -> None:
        self.folder = folder
        self.results = folder / f"results_eval_{protocol}.json"
        self.predictor = folder / f"predictor_{protocol}.safetensors"
        self.predictions = folder / f"predictions_{protocol}.csv"
        self.masks = folder / f"predictions_{protocol}"
        self.picture = folder / f"predictions_{protocol}.jpg"
        self.report = folder / f"report_{protocol}.html"
        self._protocol = protocol
        self._latest = folder / LATEST_FILE
        self._usual_names = {self.predictions: "predictions.csv", self.report: "report.html"}

    def make_room(self, results: dict[str, Any]) -> None:
        """Set aside whatever would be lost by writing these `results` and the files that go with them."""
        content = _encode(results)
        at_risk = []
        if not self.results.exists() or self.results.read_bytes() != content:
            at_risk += self._existing()
        if self._latest.exists() and self._latest.read_bytes() not in {content, *self._copies(self.results)}:
            at_risk.append(self._latest)
        self._remove_usual_copies()
        self._set_aside(at_risk)

    def publish(self, results: dict[str, Any]) -> None:
        """Write the results, once the other files are there, and give the usual names to copies of the latest."""
        files.write_atomically(self.results, _encode(results))
        files.write_atomically(self._latest, _encode(results))
        for path, name in self._usual_names.items():
            if path.exists() and (self.folder / name).exists():  # It is the user's or a run's, or is held open.
                log.warning("Leaving %s as it is. This evaluation's is %s.", self.folder / name, path.name)
            elif path.exists():
                files.write_atomically(self.folder / name, path.read_bytes())

    def keep_earlier_state(self, state_file: Path) -> None:
        """Before the protocol starts again, set aside its `state_file` together with the results that came from it."""
        earlier = [state_file, *self._existing()]
        if self._latest.exists() and self.results.exists() and self._latest.read_bytes() == self.results.read_bytes():
            earlier.append(self._latest)
        self._remove_usual_copies()
        self._set_aside(earlier)

    def _existing(self) -> list[Path]:
        paths = (self.results, self.predictor, self.predictions, self.masks, self.picture, self.report)
        return [path for path in paths if path.exists()]

    def _copies(self, path: Path, subfolders: str = "") -> set[bytes]:
        """Return the content of a file of this protocol, and of its counterparts for the others."""
        return {other.read_bytes() for other in self.folder.glob(subfolders + path.name.replace(self._protocol, "*"))}

    def _remove_usual_copies(self) -> None:
        for path, name in self._usual_names.items():
            copy = self.folder / name
            if copy.exists() and copy.read_bytes() in self._copies(path) | self._copies(path, "earlier-*/"):
                with files.best_effort(f"replace {copy}"):
                    files.retry(copy.unlink)

    def _set_aside(self, paths: list[Path]) -> None:
        if paths:
            target = files.set_aside(self.folder, paths)
            log.info("The earlier %s is now in %s.", paths[0].name, target)


def locate_predictor(name: str) -> Path:
    """Return the file that `--model` means: itself, or that of the latest evaluation in a folder."""
    path = files.full_path(name)
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"There is no evaluation at {name}. Give the --output-dir of `evaluate`.")
    predictors = {file.name: file for file in path.glob("predictor_*.safetensors")}
    try:
        latest = json.loads((path / LATEST_FILE).read_bytes())["predictor"]
    except (OSError, ValueError, KeyError, TypeError):
        latest = None
    if latest in predictors:
        return predictors[latest]
    if len(predictors) == 1 and latest is None:
        return next(iter(predictors.values()))
    if predictors:
        raise UserError(f"{name} lacks its latest model. Give one of these files: {', '.join(sorted(predictors))}.")
    raise UserError(f"{name} holds no model to predict with. `evaluate` writes one to its --output-dir: run it first.")


def _encode(results: dict[str, Any]) -> bytes:
    return (json.dumps(results, indent=2) + "\n").encode()
