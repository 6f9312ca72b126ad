"""Reading a command line, and ending a command with a message instead of a traceback."""

import argparse
import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from dinov2_win.cli.startup import INTERRUPTED  # first, to guard the imports below
from dinov2_win.config import Config, build_config, find_config, parse_overrides, read_settings
from dinov2_win.config.loading import Setting, Settings, preset_name, with_divisible_batch
from dinov2_win.errors import RunError, UserError
from dinov2_win.system import console, explanations, files, interrupts, logs, processes
from dinov2_win.training.run_folder import is_written_by_a_run
from dinov2_win.weights.locate import ARCH_OVERRIDE_KEYS


class Parser(argparse.ArgumentParser):
    """An argument parser for one command, whose errors are `UserError`s."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"dinov2-win {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        """Raise, where argparse would print the usage and exit."""
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def add_settings(self, config_help: str) -> None:
        """Add `--config` and the `key=value` overrides."""
        self.add_argument("--config", "--config-file", metavar="NAME|PATH", help=config_help)
        self.add_argument(
            "overrides",
            nargs="*",
            default=[],
            metavar="key=value",
            help="settings that override the config's, such as train.seed=1",
        )
        self.add_argument("--opts", nargs="+", default=[], help=argparse.SUPPRESS)

    def add_weights(self, required: bool = True) -> None:
        """Add `--weights`."""
        help_text = (
            "the model to use: a run folder, a checkpoint, a weights file, or a model name such as dinov2_vits14"
        )
        self.add_argument("--weights", "--pretrained-weights", required=required, help=help_text)


def command(function: Callable[[list[str]], int | None]) -> Callable[..., int]:
    """Turn a function that raises into `main(argv)`, which prints the error and returns an exit code."""

    @functools.wraps(function)
    def main(argv: Sequence[str] | None = None) -> int:
        logs.start_logging()
        processes.prepare_for_torch()
        try:
            with interrupts.raising_keyboard_interrupt():
                arguments = console.command_line() if argv is None else list(argv)
                return function(arguments) or 0
        except RunError as error:
            print(f"Error: {files.plain(error)}", file=sys.stderr)
            return error.exit_code
        except KeyboardInterrupt:
            print("Stopped.", file=sys.stderr)
            return INTERRUPTED
        except Exception as error:
            text = traceback.format_exc()
            if not explanations.is_failed_torch_import(text):
                raise
            print(f"Error: {error}\n{explanations.explain_error(text)}", file=sys.stderr)
            return RunError.exit_code

    return main


def positive(text: str) -> int:
    """Parse an integer of 1 or more."""
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not '{text}'")
    return int(text)


def up_to(most: int) -> Callable[[str], int]:
    """Return a parser of an integer from 1 to `most`."""

    def count(text: str) -> int:
        if positive(text) > most:
            raise argparse.ArgumentTypeError(f"{text} is over the limit of {most:,}")
        return int(text)

    return count


def whole(text: str) -> int:
    """Parse an integer of 0 or more."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, not '{text}'")
    return int(text)


def above_zero(text: str) -> float:
    """Parse a finite number above 0."""
    number = float(text)
    if not 0 < number < float("inf"):
        raise argparse.ArgumentTypeError(f"expected a number above 0, not '{text}'")
    return number


def read_layers(args: argparse.Namespace, flags: dict[str, Any] | None = None) -> tuple[Settings, Settings]:
    """Return the config file's settings and the command line's. `flags` maps keys to the flags' values."""
    flags = flags or {}
    from_flags = {key: Setting(value, "The command line") for key, value in flags.items() if value is not None}
    from_file = read_settings(find_config(args.config)) if args.config else {}
    from_overrides = parse_overrides([*args.overrides, *args.opts])
    if args.config and preset_name(args.config):
        from_file = with_divisible_batch(from_file, typed=from_overrides)
    return from_file, from_overrides | from_flags


class Given(NamedTuple):
    """The settings of a command on finished weights."""

    config: Config
    keys: frozenset[str]  # that the user has set, even if to their defaults

    @property
    def arch_overrides(self) -> dict[str, Any]:
        """What the user has set of the architecture, which weights from other projects do not show in full."""
        return {key: getattr(self.config.student, key) for key in ARCH_OVERRIDE_KEYS if f"student.{key}" in self.keys}


def read_given(args: argparse.Namespace, flags: dict[str, Any] | None = None) -> Given:
    """Return the settings of a command that trains nothing. `flags` maps keys to the flags' values."""
    from_file, from_command_line = read_layers(args, flags)
    if args.config and is_written_by_a_run(find_config(args.config)):
        from_file.pop("train.precision", None)  # It was resolved for training, and perhaps on other devices.
    return Given(build_config(from_file, from_command_line), frozenset(from_file | from_command_line))
