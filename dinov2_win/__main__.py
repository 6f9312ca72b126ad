"""`dinov2-win COMMAND`, which is the same as `python -m dinov2_win.COMMAND`."""

import importlib
import sys

from dinov2_win import __version__
from dinov2_win.commands import COMMANDS, request_class, startup
from dinov2_win.system import console


def main() -> int:
    """Run the command that the first argument names, and return its exit code."""
    startup.exit_on_interrupt()
    console.tolerate_any_text()
    console.tolerate_lost_output()
    name, *arguments = console.command_line() or ["--help"]
    if name in COMMANDS:
        return importlib.import_module(f"dinov2_win.{name}").main(arguments)
    if name == "--version":
        print(__version__)
    elif name in ("-h", "--help"):
        print("usage: dinov2-win COMMAND [--help]\n")
        for command in COMMANDS:
            summary = str(request_class(command).__doc__).splitlines()[0]
            print(f"  {command:10} {summary}")
    else:
        print(f"Error: there is no command '{name}'. Choose from {', '.join(COMMANDS)}.", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
