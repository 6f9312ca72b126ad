"""An evaluation's output folder. The usual names hold the latest results, and nothing earlier is overwritten.

This module does not import torch.
"""

import json
import logging
from pathlib import Path
from typing import Any

from dinov2_win.errors import UserError
from dinov2_win.system import drives, files, outputs

log = logging.getLogger(__name__)

VERSION = 2
LATEST_FILE = "results.json"
PREDICTORS = "predictor_*.safetensors"
FINE_TUNING = "fine_tuning"  # the folder of the run of `fit --train-backbone`
PROBE_STATE_FILE = "linear_classifiers.safetensors"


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
        self.manifest = folder / f"manifest_{protocol}.csv"
        self._protocol = protocol
        self._latest = folder / LATEST_FILE
        self._usual_names = {
            self.results: self._latest,
            self.predictions: folder / "predictions.csv",
            self.report: folder / "report.html",
            self.manifest: folder / "manifest.csv",
        }
        # While a new probe trains, this has the state of the one that gave the present results.
        self._earlier_state = folder / f"{protocol}_classifiers.earlier.safetensors"

    def write_results(self, results: dict[str, Any]) -> None:
        """Write the results, once the other files are there, and give the usual names to copies."""
        files.write_atomically(self.results, json.dumps(results, indent=2) + "\n")
        for path, copy in self._usual_names.items():
            if path.exists():
                files.write_atomically(copy, path.read_bytes())

    def publish(self, staged: "ResultFiles") -> None:
        """Move a whole evaluation into this folder, after setting aside whatever that would lose."""
        self._set_aside(drives.reliably(self.folder, lambda: self._at_risk_from(staged)))
        outputs.move_into_place([staged.predictor], self.folder)
        rest = drives.reliably(self.folder, lambda: self._lacking_of(staged))
        outputs.move_into_place([*rest, staged._latest], self.folder)
        for path in (self.predictions, self.report, self.manifest):
            self._update_usual_copy(path, staged)

    def keep_earlier_state(self) -> None:
        """Before the probe starts again, move its state away. Its results stay in use until there are new ones."""
        state = self.folder / PROBE_STATE_FILE
        if not self.results.exists() or self._earlier_state.exists():  # No results came from this state.
            self._set_aside([state])
            return
        try:
            files.retry(lambda: state.rename(self._earlier_state))
        except OSError as error:
            raise UserError(f"Cannot move {state} aside: {files.describe(error)}") from error

    def _existing(self) -> list[Path]:
        paths = (self.results, self.predictor, self.predictions, self.masks, self.picture, self.report, self.manifest)
        return [path for path in (*paths, self._earlier_state) if path.exists()]

    def _at_risk_from(self, staged: "ResultFiles") -> list[Path]:
        at_risk = [] if self._is_repeated_by(staged) else self._existing()
        if self._latest.exists():
            is_copy = self._latest.read_bytes() in self._copies(self.results) | {staged.results.read_bytes()}
            if not is_copy or (self._earlier_state.exists() and _is_same(self._latest, self.results)):
                at_risk.append(self._latest)
        return at_risk

    def _lacking_of(self, staged: "ResultFiles") -> list[Path]:
        return [path for path in staged._existing() if not (self.folder / path.name).exists()]

    def _is_repeated_by(self, staged: "ResultFiles") -> bool:
        """The predictor is not compared, since safetensors writes its header in any order. The results name it."""
        others = [path for path in self._existing() if path != self.predictor]
        return self.results in others and all(_is_same(path, staged.folder / path.name) for path in others)

    def _copies(self, path: Path, subfolders: str = "") -> set[bytes]:
        """Return the content of a file of this protocol, and of its counterparts for the others."""
        return {other.read_bytes() for other in self.folder.glob(subfolders + path.name.replace(self._protocol, "*"))}

    def _update_usual_copy(self, path: Path, staged: "ResultFiles") -> None:
        copy = self._usual_names[path]
        if copy.exists() and copy.read_bytes() in self._copies(path) | self._copies(path, "earlier-*/"):
            with files.best_effort(f"replace {copy}"):
                files.retry(copy.unlink)
        if path.exists() and copy.exists():  # It is the user's or a run's, or is held open.
            log.warning("Leaving %s as it is. This evaluation's is %s.", copy, path.name)
        elif path.exists():
            outputs.move_into_place([staged.folder / copy.name], self.folder)

    def _set_aside(self, paths: list[Path]) -> None:
        if not paths:
            return
        target = files.set_aside(self.folder, paths)
        if self._earlier_state in paths:
            with files.best_effort("give the earlier probe its usual name"):
                (target / self._earlier_state.name).rename(target / PROBE_STATE_FILE)
        log.info("The earlier %s is now in %s.", paths[0].name, target)


def locate_predictor(name: str) -> Path:
    """Return the file that `--model` means: itself, or that of the latest evaluation in a folder."""
    path = files.full_path(name)
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"There is no model at {name}. Give the --output-dir of `fit` or of `evaluate`.")
    predictors = {file.name: file for file in path.glob(PREDICTORS)}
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
    raise UserError(f"{name} holds no model to predict with. `fit` and `evaluate` write one to their --output-dir.")


def _is_same(first: Path, second: Path) -> bool:
    """Return whether two files, or two folders, have the same content."""
    if first.is_dir() and second.is_dir():
        names = {path.name for folder in (first, second) for path in folder.iterdir()}
        return all(_is_same(first / name, second / name) for name in names)
    return first.is_file() and second.is_file() and first.read_bytes() == second.read_bytes()
