"""What a user may write for a dataset: a path, or a string such as `ImageNet:split=TRAIN:root=D:\\in1k`.

Several sources stand on a line each.
"""

import re
from pathlib import Path
from typing import NamedTuple

from dinov2_win.errors import UserError
from dinov2_win.system.files import full_path

BUNDLED_TRAIN = "FashionMNIST:split=TRAIN"

# The splits of each named kind of dataset. The first is the default.
_SPLITS = {"ImageNet": ("train", "val", "test"), "ImageNet22k": ("",), "FashionMNIST": ("train", "test")}
# The original needs `extra` for an index of the files. Listing the folder is quick enough here, so it is ignored.
_OPTIONS = {"split", "root", "extra"}
# Only a colon before `key=` separates two options, so that drive letters survive.
_OPTION_SEPARATOR = re.compile(r":(?=\w+=)")


class Spec(NamedTuple):
    """The parts of one source's string."""

    kind: str  # "folder" for any path, or the name of a dataset.
    root: str
    split: str = ""

    @property
    def has_images(self) -> bool:
        """Return False for the original's placeholders, which name a dataset but no folder."""
        return bool(self.root) or self.kind == "FashionMNIST"


def sources_of(text: str) -> list[str]:
    """Return the one or more sources that a dataset's text names."""
    return text.strip("\n").split("\n")


def parse_spec(text: str) -> Spec:
    """Split the first source of `text` into its parts. Anything that does not start with a dataset's name is a path."""
    text = sources_of(text)[0]
    kind, _, option_text = text.partition(":")
    if kind not in _SPLITS:
        return Spec("folder", text)
    if not option_text and Path(text).is_dir():  # A folder that happens to have a dataset's name.
        return Spec("folder", text)

    options = {}
    for option in filter(None, _OPTION_SEPARATOR.split(option_text)):
        key, _, value = option.partition("=")
        options[key] = value
    if unknown := options.keys() - _OPTIONS:
        raise UserError(f"{text} has the unknown part {min(unknown)}. Write {kind}:split=...:root=...")

    splits = _SPLITS[kind]
    split = options.get("split", splits[0]).lower()
    if split not in splits:
        known_splits = ", ".join(splits).upper() or "none"
        raise UserError(f"{kind} has no split {split.upper()}. It has: {known_splits}.")
    return Spec(kind, options.get("root", ""), split)


def locate(text: str) -> list[Path]:
    """Return the folder or file of each source. This raises if one is missing, so it is a quick first check."""
    return [_locate_source(source) for source in sources_of(text)]


def is_bundled(text: str) -> bool:
    """Return whether any source is of the bundled images, which are not files."""
    return any(parse_spec(source).kind == "FashionMNIST" for source in sources_of(text))


def is_pattern(source: str) -> bool:
    """Return whether what is given for masks is a pattern on their names, such as `*_gt.png`, and no path."""
    return "*" in source


def locate_masks(text: str) -> None:
    """Raise if a source of masks is missing. Patterns are checked once the files are listed."""
    for source in sources_of(text):
        if not is_pattern(source):
            _locate_source(source)


def is_same_dataset(first: str, second: str) -> bool:
    """Return whether two texts name the same sources, however each spells them."""
    return set(locate(first)) == set(locate(second))


def check_output_is_not_a_source(output: str, text: str) -> None:
    """Refuse to write over the table that lists the images."""
    if full_path(output) in locate(text) and full_path(output).is_file():
        raise UserError(f"The output {output} is the dataset itself. Choose another name.")


def _locate_source(text: str) -> Path:
    spec = parse_spec(text)
    if spec.kind == "FashionMNIST":
        return Path(__file__).parent.parent / "fashion_mnist" / f"{spec.split}.npz"
    if not spec.root:
        raise UserError(f"The dataset '{text}' names no folder. Give a folder, or add :root=FOLDER.")
    path = full_path(spec.root) / spec.split
    if not (path.is_dir() or path.is_file()):
        raise UserError(f"The data {'file' if path.suffix else 'folder'} {path} does not exist.")
    return path
