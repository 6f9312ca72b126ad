"""The notice that lies beside weights which are under a family's license."""

import logging
import textwrap
from collections.abc import Iterable
from pathlib import Path

from dinov2_win.models.families import family_named
from dinov2_win.models.families.base import License
from dinov2_win.system import files

log = logging.getLogger(__name__)


def notices(families: Iterable[str]) -> dict[str, str]:
    """Return the text of each family's notice, by its file name."""
    return {
        name: f"The weights in this folder come from weights under the {license.title}:\n{license.address}\n\n"
        f"{textwrap.fill(license.summary, 100)}\n"
        for name, license in _by_file_name(families).items()
    }


def leave_notices(families: Iterable[str], folder: Path) -> None:
    """Write those that `folder` lacks."""
    for name, text in notices(families).items():
        if not (folder / name).exists():
            files.write_atomically(folder / name, text)
    announce(families, folder)


def announce(families: Iterable[str], folder: Path) -> None:
    """Point to the notices in `folder`."""
    for name, license in _by_file_name(families).items():
        log.info("The result is under the %s. See %s.", license.title, folder / name)


def _by_file_name(families: Iterable[str]) -> dict[str, License]:
    return {f"NOTICE_{name}.txt": license for name in families if (license := family_named(name).license)}
