"""Whether this is Windows, and the settings in its registry. Standard library only: setup uses it too."""

import contextlib
import sys
from typing import Any

WINDOWS = sys.platform == "win32"


def long_paths_enabled() -> bool:
    """Return whether ordinary paths may be longer than 260 characters."""
    return not WINDOWS or bool(system_setting("FileSystem", "LongPathsEnabled"))


def system_setting(key: str, name: str) -> Any:
    """Return a value from the system's part of the registry, or None if there is none."""
    if sys.platform == "win32":
        import winreg

        path = rf"SYSTEM\CurrentControlSet\Control\{key}"
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as opened:
            return winreg.QueryValueEx(opened, name)[0]
    return None
