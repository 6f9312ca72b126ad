"""A request as the words of a command line, and as Python's keywords."""

import argparse
import functools
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from dinov2_win.commands import request_class
from dinov2_win.commands.base import Request, run_guarded
from dinov2_win.commands.startup import INTERRUPTED
from dinov2_win.config.flags import REQUIRED, Flag, Form
from dinov2_win.errors import UserError
from dinov2_win.system import console
from dinov2_win.system.events import Failed
from dinov2_win.system.windows import WINDOWS

RequestT = TypeVar("RequestT", bound=Request)

_LIST_FORMS: dict[Form, dict[str, Any]] = {
    Form.LIST: {"nargs": "+"},
    Form.REPEATED: {"action": "append"},
    Form.PAIRS: {"action": "append", "nargs": 2, "metavar": ("NAME", "ARGUMENTS")},
    Form.SOURCES: {"action": "append"},
    Form.WORDS: {"nargs": "*"},
}
_BARE_FORMS = (Form.WORD, Form.WORDS)
_ESCAPES = {"\a": "a", "\b": "b", "\t": "t", "\n": "n", "\v": "v", "\f": "f", "\r": "r"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def build_parser(request: type[Request]) -> argparse.ArgumentParser:
    """Return a command's parser, whose results have only the options that were given."""
    parser = _Parser(f"dinov2-win {request.name}", description=request.__doc__, allow_abbrev=False)
    groups = functools.cache(lambda heading: parser.add_argument_group(*heading.split(": ", 1)) if heading else parser)
    for name, flag in request.flags().items():
        options: dict[str, Any] = {"help": _help_of(flag), "default": argparse.SUPPRESS}
        if flag.form is Form.SWITCH:
            options["action"] = "store_true"
        else:
            options |= {"type": functools.partial(_parse_word, flag), "metavar": flag.metavar, "choices": flag.choices}
            options |= _LIST_FORMS.get(flag.form, {"nargs": "?"} if flag.form is Form.OPTIONAL_VALUE else {})
        if flag.form is Form.WORDS:
            options["default"] = []
        if flag.form in _BARE_FORMS:
            parser.add_argument(name, **options)
        else:
            groups(flag.heading).add_argument(*flag.spellings, dest=name, required=flag.default is REQUIRED, **options)
    return parser


def from_words(request: type[RequestT], words: Sequence[str]) -> RequestT:
    """Read a command line."""
    given = vars(build_parser(request).parse_intermixed_args(words))
    return request.of({name: _stored(request.flags()[name], value) for name, value in given.items() if value != []})


def to_words(request: Request) -> list[str]:
    """Undo `from_words`."""
    flags = request.flags()
    words: list[str] = []
    # Words without a flag come first, where no list can take them for its own.
    for name, value in sorted(request.values().items(), key=lambda item: flags[item[0]].form not in _BARE_FORMS):
        flag = flags[name]
        items = _items(flag, value)
        if flag.form is Form.SWITCH:
            words.append(flag.spellings[0])
        elif flag.form is Form.PAIRS:
            words += [word for pair in value for word in (flag.spellings[0], *pair)]
        elif flag.form is Form.LIST:
            words += [flag.spellings[0], *items]
        else:
            words += items if flag.form in _BARE_FORMS else [f"{flag.spellings[0]}={item}" for item in items]
    return words


def as_typed(request: Request) -> str:
    """Return the line that a user would type in this system's terminal."""
    words = ["dinov2-win", request.name, *to_words(request)]
    if not WINDOWS:
        return shlex.join(words)
    # Unlike `subprocess.list2cmdline`, this also quotes what only cmd.exe would take for its own.
    quoted = (subprocess.list2cmdline([word]) for word in words)
    return " ".join(f'"{word}"' if re.search(r"[&|<>^()]", word) and word[0] != '"' else word for word in quoted)


def split_words(arguments: str) -> list[str]:
    """Split words as a shell would, but leave the backslashes of Windows' paths."""
    words = shlex.shlex(arguments, posix=True)
    words.whitespace_split = True
    words.escape = words.commenters = ""
    try:
        return list(words)
    except ValueError:
        raise UserError(f"A quote is left open in: {arguments}") from None


def keywords_of(request: type[Request]) -> dict[str, str]:
    """Return the option that each of Python's keywords stands for."""
    flags = request.flags()
    return {word.lstrip("-").replace("-", "_"): name for name, flag in flags.items() for word in flag.spellings}


def from_keywords(request: type[RequestT], keywords: Mapping[str, object]) -> RequestT:
    """Read a Python caller's arguments, which are named as the flags are. None and False stand for not given."""
    flags = request.flags()
    names = keywords_of(request)
    values = {}
    for keyword, value in keywords.items():
        if keyword not in names:
            raise UserError(f"{request.name} has no option {keyword}. See `dinov2-win {request.name} --help`.")
        if value is not None and value is not False and value != [] and value != ():
            values[names[keyword]] = _parse_keyword(flags[names[keyword]], keyword, value)
    if missing := [name for name, flag in flags.items() if flag.default is REQUIRED and name not in values]:
        raise UserError(f"{request.name} needs {' and '.join(missing)}.")
    return request.of(values)


def command_line(name: str) -> Callable[..., int]:
    """Return a command's `main(argv)`, which prints any error and returns an exit code."""
    request = request_class(name)

    def main(argv: Sequence[str] | None = None) -> int:
        end = run_guarded(lambda: from_words(request, console.command_line() if argv is None else argv).start())
        if isinstance(end, Failed):
            print(end.message if end.exit_code == INTERRUPTED else f"Error: {end.message}", file=sys.stderr)
        return end.exit_code

    return main


def _help_of(flag: Flag) -> str:
    if not flag.help:
        return argparse.SUPPRESS
    is_shown = flag.default is not REQUIRED and flag.default and flag.form is not Form.SWITCH
    default = f" (default: {' '.join(_items(flag, flag.default))})" if is_shown else ""
    return (flag.help + default).replace("%", "%%")


def _parse_word(flag: Flag, word: str) -> Any:
    try:
        return flag.parse(word)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse_keyword(flag: Flag, keyword: str, value: Any) -> Any:
    if flag.form is Form.SWITCH:
        return bool(value)
    if flag.form is Form.PAIRS:
        return [[str(name), str(text)] for name, text in dict(value).items()]
    is_list = isinstance(value, list | tuple)
    if is_list and flag.form not in _LIST_FORMS:
        value = [",".join(map(str, value))]  # as in gpus=[0, 2]
    parsed = []
    for item in value if is_list else [value]:
        text = os.fspath(item) if isinstance(item, os.PathLike) else str(item)
        if escape := next((own for own in text if own in _ESCAPES), None):
            raise UserError(
                f"{keyword} is {text!r}, in which Python has taken \\{_ESCAPES[escape]} for a control character. "
                'Write r"..." for a path with backslashes.'
            )
        if flag.choices and text not in flag.choices:
            raise UserError(f"{keyword} cannot be {text!r}. Choose from {', '.join(flag.choices)}.")
        try:
            parsed.append(flag.parse(text))
        except ValueError as error:
            raise UserError(f"{keyword}: {error}.") from None
    return _stored(flag, parsed) if flag.form in _LIST_FORMS else parsed[0]


def _stored(flag: Flag, value: Any) -> Any:
    return "\n".join(value) if flag.form is Form.SOURCES else value


def _items(flag: Flag, value: Any) -> list[str]:
    if flag.form is Form.SOURCES:
        return value.split("\n")
    return [str(item) for item in value] if flag.form in _LIST_FORMS else [str(value)]
