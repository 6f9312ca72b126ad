"""From the bytes that an editor saved to YAML nodes. Scalars stay text, for the schema to convert."""

import codecs
import re
from pathlib import Path

import yaml

from dinov2_win.errors import UserError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_NODES = 20_000

_QUOTED_VALUE = re.compile(r'(?m)(^[ \t]*|[:,\[][ \t]*)"([^"\n]*\\[^"\n]*)"(?=[ \t]*(?:$|[#,}\]]))')
_PASTED_SPACES = re.compile(r"(?m)(?:^|(?<=[:,]))[ \xa0]+")  # web pages and e-mail turn spaces into no-break ones
_DELIBERATE_ESCAPE = re.compile(r"\\\\|\\u[0-9a-fA-F]{4}|\\x[89A-F][0-9A-F]")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 1024} KiB, so it cannot be a config file.")
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in raw[:2]:
        encodings = ["utf-16-le" if raw[0] else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            return re.sub(r"\r\n?", "\n", raw.decode(encoding))
        except UnicodeDecodeError:
            continue
    raise UserError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def parse(text: str, origin: str) -> yaml.Node | None:
    text = _PASTED_SPACES.sub(lambda match: " " * len(match[0]), text)
    text = _QUOTED_VALUE.sub(_keep_backslashes, text)
    try:
        _check_size(text, origin)
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if not is_null(node)]
    except yaml.MarkedYAMLError as error:
        marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
        lines = " to ".join(dict.fromkeys(str(mark.line + 1) for mark in marks))
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise UserError(f"{origin}, line {lines}: not valid YAML ({error.problem}).{hint}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{origin}, line {line}: YAML allows no control characters.") from error
    if len(documents) > 1:
        raise UserError(f"{origin}, line {documents[1].start_mark.line + 1}: a config is a single YAML document.")
    return documents[0] if documents else None


def is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _keep_backslashes(match: re.Match[str]) -> str:
    r"""Requote "D:\new\train", in which YAML would find a line break and a tab. "D:\\new" stays as it is."""
    lead, body = match.groups()
    if "\\" not in _DELIBERATE_ESCAPE.sub("", body) and not re.match(r"[A-Za-z]:\\[^\\]", body):
        return match[0]
    return lead + "'" + body.replace("'", "''") + "'"


def _check_size(text: str, origin: str) -> None:
    """Bound depth and size before building anything. An alias counts as all that it stands for."""
    nodes = 0
    open_collections: list[tuple[str | None, int]] = []
    anchor_sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        nodes += anchor_sizes.get(event.anchor, MAX_NODES) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.ScalarEvent):
            anchor_sizes[event.anchor] = 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, nodes))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchor_sizes[anchor] = nodes - start
        if nodes > MAX_NODES or len(open_collections) > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise UserError(
                f"{origin}, line {line}: too large or too deeply nested for a config "
                "(or an alias has no finished anchor)."
            )
