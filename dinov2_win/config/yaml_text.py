"""From the text that people write to YAML nodes. Scalars stay text, for the schema to convert."""

import re

import yaml

from dinov2_win.errors import UserError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_NODES = 20_000

# Web pages and e-mail turn indentation, and the space after a colon or a comma, into no-break spaces.
_PASTED_SPACES = re.compile(r"(?m)(?:^|(?<=[:,]))[ \xa0]+")
_QUOTED_WITH_BACKSLASH = re.compile(
    r"""
    (?P<lead> ^[ \t]* | [:,\[][ \t]* )  # Where a value may start.
    "(?P<body> [^"\n]* \\ [^"\n]* )"
    (?= [ \t]* (?: $ | [\#,}\]] ) )  # Where a value may end.
    """,
    re.MULTILINE | re.VERBOSE,
)
_DELIBERATE_ESCAPE = re.compile(r"\\\\|\\u[0-9a-fA-F]{4}|\\x[89A-F][0-9A-F]")
_UNESCAPED_DRIVE = re.compile(r"[A-Za-z]:\\[^\\]")


def parse(text: str, origin: str) -> yaml.Node | None:
    """Return the one YAML document in `text`, or None if there is none. Messages name `origin` and the line."""
    text = _PASTED_SPACES.sub(lambda match: " " * len(match[0]), text)
    text = _QUOTED_WITH_BACKSLASH.sub(_keep_backslashes, text)
    try:
        _check_size(text, origin)
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if not is_null(node)]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, origin) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{origin}, line {line}: YAML allows no control characters.") from error
    if len(documents) > 1:
        raise UserError(f"{origin}, line {documents[1].start_mark.line + 1}: a config is a single YAML document.")
    return documents[0] if documents else None


def is_null(node: yaml.Node) -> bool:
    """Return whether a node is `null`, `~` or left empty."""
    return node.tag.endswith(":null")


def _syntax_error(error: yaml.MarkedYAMLError, origin: str) -> UserError:
    line_numbers = {mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark}
    lines = " to ".join(str(number) for number in sorted(line_numbers))
    hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
    return UserError(f"{origin}, line {lines}: not valid YAML ({error.problem}).{hint}")


def _keep_backslashes(match: re.Match[str]) -> str:
    r"""Put "D:\new\train" in single quotes, or YAML would find a line break and a tab. "D:\\new" stays as it is."""
    body = match["body"]
    has_bare_backslash = "\\" in _DELIBERATE_ESCAPE.sub("", body)
    if not has_bare_backslash and not _UNESCAPED_DRIVE.match(body):
        return match[0]
    escaped_body = body.replace("'", "''")
    return f"{match['lead']}'{escaped_body}'"


def _check_size(text: str, origin: str) -> None:
    """Bound the depth and the size before building anything. An alias counts as all the nodes that it stands for."""
    nodes = 0
    open_collections: list[tuple[str | None, int]] = []  # The anchor of each, and the count of nodes at its start.
    nodes_of_anchor: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            # An alias inside its own anchor is endless.
            nodes += nodes_of_anchor.get(event.anchor, MAX_NODES)
        else:
            nodes += 1

        if isinstance(event, yaml.ScalarEvent):
            nodes_of_anchor[event.anchor] = 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, nodes))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, nodes_at_start = open_collections.pop()
            nodes_of_anchor[anchor] = nodes - nodes_at_start

        if nodes > MAX_NODES or len(open_collections) > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise UserError(
                f"{origin}, line {line}: too large or too deeply nested for a config "
                "(or an alias has no finished anchor)."
            )
