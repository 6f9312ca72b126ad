"""The failures that end a command with a message instead of a traceback."""


class RunError(Exception):
    """Work that had started could not go on. The message names the cause."""

    exit_code = 1


class UserError(RunError):
    """The input is at fault, so a restart would not help. The message names the cause and the fix."""

    exit_code = 2


class PeerError(RunError):
    """Another rank is gone or late, so the cause lies there, and nothing that needs every rank can be done."""


def check_format_version(source: object, found: int, newest_known: int) -> None:
    """Refuse a stored file whose format is newer than this release knows."""
    if found > newest_known:
        raise UserError(f"{source} has format version {found}. Upgrade dinov2_win to read it.")
