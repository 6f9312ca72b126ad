"""The folder that holds the page's work: a subfolder for each dataset, and one for the jobs of all."""

import contextlib
import itertools
import json
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dinov2_win import jobs
from dinov2_win.commands import request_class
from dinov2_win.commands.base import Request
from dinov2_win.commands.spelling import from_keywords, keywords_of
from dinov2_win.data.datasets.specs import locate
from dinov2_win.errors import UserError
from dinov2_win.system import files
from dinov2_win.web.job_view import JobView
from dinov2_win.web.pictures import root_of

_PROJECT_FILE = "project.json"
_JOBS = ".jobs"
_QUEUED = ("audit", "train", "compare", "fit")  # They take the cards for long. The others start at once.


@dataclass
class Project:
    """One dataset, with all that has been made of it."""

    folder: Path
    data: str
    options: dict[str, Any]  # on how to read it, as keywords of the commands
    chosen: list[str]  # the further files and folders that the user has named

    @property
    def name(self) -> str:
        """What it is called in addresses."""
        return self.folder.name

    @property
    def image_folder(self) -> Path:
        """The folder in which its images lie, or else their archive."""
        root = root_of(self.options.get("image_folder") or self.data)
        return root.parent if root.is_file() else root

    def save(self) -> None:
        """Write its file."""
        content = {"version": 1, "data": self.data, "options": self.options, "chosen": self.chosen}
        files.write_atomically(self.folder / _PROJECT_FILE, json.dumps(content, indent=2))

    def choose(self, path: str) -> None:
        """Allow pictures of the images there to be shown."""
        self.chosen = list(dict.fromkeys([*self.chosen, path]))
        self.save()

    def new_folder(self, kind: str, name: str) -> Path:
        """Make a folder for one job's results."""
        return _new_folder(self.folder / kind, name)


class Workspace:
    """`shared` has the keywords that every job gets, if its command takes them."""

    def __init__(self, folder: Path, shared: Mapping[str, Any]) -> None:
        self.folder = folder
        self.lock = threading.RLock()  # for whatever reads files in order to change them
        self._shared = shared
        self._views: dict[Path, JobView] = {}

    def projects(self) -> dict[str, Project]:
        """Return all, the latest first, by their names."""
        paths = sorted(self.folder.glob(f"*/{_PROJECT_FILE}"), key=lambda path: path.stat().st_mtime, reverse=True)
        projects = {}
        for path in paths:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # It has been spoiled by hand.
                own = json.loads(path.read_bytes())
                projects[path.parent.name] = Project(path.parent, own["data"], own["options"], own["chosen"])
        return projects

    def project_for(self, data: str) -> Project:
        """Return the project of a folder, a table or an archive, which is made if there is none."""
        (path,) = locate(data)
        if self.folder.is_relative_to(path):
            raise UserError(
                f"{path} holds the page's own work, which would be taken for images. Choose a folder in it."
            )
        with self.lock:
            known = next((own for own in self.projects().values() if own.data == files.plain(path)), None)
            project = known or Project(_new_folder(self.folder, path.stem), files.plain(path), {}, [])
            project.save()
        return project

    def jobs(self, project: Project | None = None, command: str = "") -> list[JobView]:
        """Return the jobs of a project or of all, of a command or of all, the latest first."""
        with self.lock:
            folders = [path.parent for path in self.folder.glob(f"{_JOBS}/*/{jobs.PROCESS_FILE}")]
            self._views = {folder: self._views.get(folder) or JobView(folder) for folder in folders}
            views = sorted(self._views.values(), key=lambda view: view.number, reverse=True)
        return [own for own in views if (not project or own.project == project.name) and command in ("", own.command)]

    def start(self, project: Project, command: str, **keywords: Any) -> JobView:
        """Start a command for a project, or queue it."""
        return self.submit(project.name, self.request_for(command, **keywords))

    def request_for(self, command: str, takes_settings: bool = True, **keywords: Any) -> Request:
        """Return the request with those of the `keywords` and of the shared ones that the command knows."""
        kind = request_class(command)
        shared_settings = self._shared.get("overrides", []) if takes_settings else []
        keywords["overrides"] = [*keywords.get("overrides", []), *shared_settings]
        names = keywords_of(kind)
        return from_keywords(
            kind, {key: own for key, own in {**self._shared, **keywords}.items() if key in names and own != ""}
        )

    def submit(self, project_name: str, request: Request, working_folder: Path | None = None) -> JobView:
        """Do the same for a request that is whole."""
        with self.lock:
            earlier = self.jobs()
            after = [own.job for own in earlier if own.command in _QUEUED and own.state.is_busy]
            number = max(
                (int(path.name.partition(" ")[0]) for path in self.folder.glob(f"{_JOBS}/[0-9]* *")), default=0
            )
            folder = files.writable_folder(self.folder / _JOBS / JobView.folder_name(number + 1, request, project_name))
            jobs.start(request, folder, after=after if request.name in _QUEUED else (), working_folder=working_folder)
            return JobView(folder)


def _new_folder(parent: Path, name: str) -> Path:
    """The number keeps it apart from others, and from the names that Windows reserves."""
    stem = re.sub(r"[\W_]+", "-", name).strip("-")[:40] or "images"
    files.make_folder(parent)
    folder = next(own for own in (parent / f"{stem}-{number}" for number in itertools.count(1)) if not own.exists())
    return files.writable_folder(folder)
