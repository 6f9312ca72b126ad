"""The failures that end a command with a message instead of a traceback."""


class RunError(Exception):
    """Work that had started could not go on. The message names the cause."""

    exit_code = 1


class UserError(RunError):
    """The input is at fault, so a restart would not help. The message names the cause and the fix."""

    exit_code = 2


class PeerError(RunError):
    """Another rank is gone or late, so the cause lies there, and nothing that needs every rank can be done."""


class CardsLeftOut(RunError):
    """The cards of these `ranks` of the machine would slow the job or stop it. The launcher starts it without them."""

    def __init__(self, harm: str, ranks: list[int]) -> None:
        super().__init__(harm, ranks)
        self.harm = harm  # It completes the sentence "With it, ...".
        self.ranks = ranks


def check_format_version(source: object, found: int, newest_known: int) -> None:
    """Refuse a stored file whose format is newer than this release knows."""
    if found > newest_known:
        raise UserError(f"{source} has format version {found}. Upgrade dinov2_win to read it.")
