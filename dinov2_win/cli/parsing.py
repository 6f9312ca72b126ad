"""Reading a command line, and ending a command with a message instead of a traceback."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from dinov2_win.cli.startup import INTERRUPTED  # first, to guard the imports below
from dinov2_win.config import Config, build_config, find_config, parse_overrides, read_settings
from dinov2_win.config.loading import Setting, Settings
from dinov2_win.errors import RunError, UserError
from dinov2_win.system import files, interrupts, logs, os_support
from dinov2_win.weights.locate import ARCH_OVERRIDE_KEYS


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"dinov2-win {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def add_settings(self, config_help: str) -> None:
        self.add_argument("--config", "--config-file", metavar="NAME|PATH", help=config_help)
        self.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="settings over the config's")
        self.add_argument("--opts", nargs="+", default=[], help=argparse.SUPPRESS)

    def add_weights(self, required: bool = True) -> None:
        help_text = "a run folder, a checkpoint, a weights file, or a model name such as dinov2_vits14"
        self.add_argument("--weights", "--pretrained-weights", required=required, help=help_text)


def command(function: Callable[[list[str]], int | None]) -> Callable[..., int]:
    """Make `main(argv) -> exit code` of a function that raises."""

    @functools.wraps(function)
    def main(argv: Sequence[str] | None = None) -> int:
        logs.start_logging()
        os_support.prepare_for_torch()
        try:
            with interrupts.raising_keyboard_interrupt():
                return function(os_support.command_line() if argv is None else list(argv)) or 0
        except RunError as error:
            print(f"Error: {files.plain(error)}", file=sys.stderr)
            return error.exit_code
        except KeyboardInterrupt:
            print("Stopped.", file=sys.stderr)
            return INTERRUPTED

    return main


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not '{text}'")
    return int(text)


def whole(text: str) -> int:
    return 0 if text == "0" else positive(text)


def above_zero(text: str) -> float:
    if not 0 < (number := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"expected a number above 0, not '{text}'")
    return number


def read_layers(args: argparse.Namespace, flags: dict[str, Any] | None = None) -> tuple[Settings, Settings]:
    """The config file's settings, and the command line's. `flags` are options that stand for keys."""
    given = {key: Setting(value, "The command line") for key, value in (flags or {}).items() if value is not None}
    from_file = read_settings(find_config(args.config)) if args.config else {}
    return from_file, parse_overrides([*args.overrides, *args.opts]) | given


def config_and_arch_overrides(
    args: argparse.Namespace, flags: dict[str, Any] | None = None
) -> tuple[Config, dict[str, Any]]:
    """For commands on finished weights. Hints are what the user said of things that a foreign file does not show."""
    from_file, typed = read_layers(args, flags)
    config = build_config(from_file, typed)
    return config, {
        key: getattr(config.student, key) for key in ARCH_OVERRIDE_KEYS if f"student.{key}" in from_file | typed
    }
