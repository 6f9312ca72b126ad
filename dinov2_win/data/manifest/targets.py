"""What a dataset's labels are: classes, tags, numbers, masks, or only the word that an image is good.

The manifest holds each label as text. This settles which task that makes, and refuses labels that cannot serve it.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.manifest import NO_MASK, Manifest, Role
from dinov2_win.data.manifest.origin import THE_FOLDERS, Origin, in_words
from dinov2_win.errors import UserError
from dinov2_win.system.text import counted, first_few

log = logging.getLogger(__name__)

CLASSIFY, MULTILABEL, REGRESS, SEGMENT, ANOMALY = TASKS = ("classify", "multilabel", "regress", "segment", "anomaly")

TAG_SEPARATOR = "|"
NO_TAGS = "(none)"  # An empty label would mean that nobody has looked at the image.

_NUMBER = re.compile(r"[+-]?(\d+\.?|\d*[.,]\d+)(e[+-]?\d+)?( ?%)?", re.IGNORECASE)
_IN_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_A_UNIT = re.compile(r"[+-]?\d+([.,]\d+)? ?(?P<unit>[^\d\s.,]{1,4})")
_TWO_IDS = re.compile(r"(\d+),(\d+)")
_GOOD_NAMES = {"good", "ok", "normal", "healthy", "pass", "nominal", "intact"}
_CLASS_TITLES = ("label", "class", "category", "digit")
_MOST_CLASSES_THAT_NEED_NO_REPEATS = 20
_NUMBER_STRATA = 5
_NAMED = 5


class TwoTasks(UserError):
    """The labels would serve either of two tasks, and only the user knows which is meant."""


def is_number(text: str) -> bool:
    """Return whether a label is a number, with a decimal point or a decimal comma, and perhaps in percent."""
    return _NUMBER.fullmatch(text) is not None


def as_number(text: str) -> float:
    """Return such a label's value."""
    return float(text.replace(",", ".").removesuffix("%"))


def are_measured(distinct: set[str], rows: int) -> bool:
    """Return whether labels are numbers that cannot be those of classes: they have fractions, or rarely repeat."""
    if not distinct or not all(map(is_number, distinct)):
        return False
    are_whole = all(value.lstrip("+-").rstrip(".% ").isdecimal() for value in distinct)
    return not are_whole or len(distinct) > max(rows / 2, _MOST_CLASSES_THAT_NEED_NO_REPEATS)


def tags_of(label: str) -> list[str]:
    """Return the tags in a label."""
    return [tag for tag in label.split(TAG_SEPARATOR) if tag not in ("", NO_TAGS)]


def label_of(tags: Iterable[str]) -> str:
    """Undo `tags_of`."""
    return TAG_SEPARATOR.join(dict.fromkeys(filter(None, tags))) or NO_TAGS


def settle_task(manifest: Manifest) -> str:
    """Return the task that the labels and the masks allow, or nothing if there are none. Stop if two are possible."""
    labels = manifest.labels[manifest.is_used]
    distinct = set(labels) - {""}
    trained = set(manifest.labels[manifest.is_used & (manifest.splits == Split.TRAIN)])
    if len(distinct) > 1 and len(trained) == 1 and next(iter(trained)).casefold() in _GOOD_NAMES:
        return ANOMALY
    if (manifest.masks[manifest.is_used] != NO_MASK).any():
        if len(distinct) > 1:
            raise _two_readings(manifest, "has both labels and masks", CLASSIFY, SEGMENT)
        return SEGMENT
    if not distinct:
        return ""
    if any(TAG_SEPARATOR in label or label == NO_TAGS for label in distinct):
        return MULTILABEL

    origins = manifest.origins.get("label", [])
    are_from_classes = not origins or any(map(_holds_classes, origins))
    numbers = set(filter(is_number, distinct))
    is_mostly_numbers = len(numbers) > max(len(distinct) / 2, 2)
    if is_mostly_numbers and origins != [THE_FOLDERS]:
        if _may_be_lists_of_ids(numbers):
            finding = f"has the labels {_some(distinct)}, which may be decimals or lists of tags"
            raise _two_readings(manifest, finding, REGRESS, MULTILABEL)
        if are_measured(numbers, int(np.count_nonzero(labels))):
            return REGRESS
        if not are_from_classes or min(map(as_number, numbers)) > 1:  # Classes are counted from 0 or 1.
            finding = f"has the labels {_some(distinct)}, which may be classes or grades"
            raise _two_readings(manifest, finding, CLASSIFY, REGRESS)
    if not are_from_classes and len(distinct) > 2 and _are_numbers_of_one_unit(distinct):
        raise TwoTasks(
            f"{manifest.files.description} has the labels {_some(distinct)}. If they are classes, pass --task "
            f"{CLASSIFY}. If they are measurements, write them without the unit."
        )
    return CLASSIFY


def _holds_classes(origin: Origin) -> bool:
    has_class_title = len(origin.titles) == 1 and origin.titles[0].lower().startswith(_CLASS_TITLES)
    return origin == THE_FOLDERS or origin.is_one_hot or has_class_title


def check_labels(manifest: Manifest) -> None:
    """Refuse labels from which the manifest's task cannot be learned."""
    task = manifest.task
    if task in (SEGMENT, ANOMALY):
        return
    name = manifest.files.description
    origins = manifest.origins.get("label", [])
    rows = np.flatnonzero(manifest.is_used & (manifest.labels != ""))
    distinct = set(manifest.labels[rows])
    if not distinct and origins and origins[0].titles:
        raise UserError(f"In {name}, {in_words(origins)} is empty. Choose another with --label-column.")
    if not distinct:
        raise UserError(
            f"{name} has no labels. Give it a subfolder for each class, a table with a column of labels "
            f"(--label-column), or masks (--masks). To learn from good images alone, pass --task {ANOMALY}."
        )
    if task == REGRESS:
        if (row := next((own for own in rows.tolist() if not is_number(manifest.labels[own])), None)) is not None:
            raise UserError(
                f"{manifest.files.name(row)} has the label {manifest.labels[row]!r}, which is not a number. Correct "
                f"it or leave its cell empty. If the labels are classes, pass --task {CLASSIFY}."
            )
        if not all(abs(as_number(label)) < 1e30 for label in distinct):
            raise UserError(f"Some labels of {name} are beyond 1e30, which is the limit for numbers.")
        if example := _in_thousands(distinct):
            raise UserError(
                f"The labels of {name}, such as {example}, may have decimals or be in thousands. Write them without a "
                "separator of thousands, or with four decimals."
            )
        distinct = set(map(str, map(as_number, distinct)))
    if len(distinct) == 1:
        raise UserError(
            f"Every labeled image of {name} has the label {next(iter(distinct))}, and a model needs at least two to "
            f"tell apart. To learn from good images alone, pass --task {ANOMALY}."
        )


def good_class(manifest: Manifest, settings: Data) -> str:
    """Return the label of the images that are no anomalies. If none has a label, all are good."""
    distinct = set(manifest.labels[manifest.is_used]) - {""}
    if settings.good_class and settings.good_class not in distinct:
        raise UserError(f"--good-class is {settings.good_class}, but the labels are: {_some(distinct) or 'none'}.")
    trained = set(manifest.labels[manifest.is_used & (manifest.splits <= Split.TRAIN)]) - {""}
    named = {label for label in distinct if label.casefold() in _GOOD_NAMES}
    # Among images without a label, those that have the only one may as well be the defects.
    others = [] if distinct and not all(manifest.labels[manifest.is_used]) else [trained, distinct or {""}]
    for candidates in ({settings.good_class} - {""}, named, *others):
        if len(candidates) == 1:
            return next(iter(candidates))
    raise UserError(
        f"Which of {_some(distinct)} are the good images? Label them, and name that label with --good-class."
    )


def take_training_images_for_good(manifest: Manifest) -> None:
    """Where only the images to be scored on have labels, all others are the good ones to learn from."""
    is_training = manifest.is_used & (manifest.roles == Role.DATA) & (manifest.splits <= Split.TRAIN)
    if manifest.good_label and is_training.any() and not any(manifest.labels[is_training]):
        manifest.labels[is_training] = manifest.good_label
        manifest.note("label", Origin(f"taking the training images, which have none, for {manifest.good_label}"))


def strata(labels: np.ndarray, task: str) -> np.ndarray:
    """Return a text for each of the `labels`, such that a split should take its share of each."""
    if task == REGRESS:
        ranks = np.array([as_number(label) for label in labels]).argsort(kind="stable").argsort()
        count = min(_NUMBER_STRATA, max(len(labels) // 5, 1))
        return (ranks * count // max(len(labels), 1)).astype(str).astype(object)
    if task == MULTILABEL:  # An image goes by its rarest tag.
        uses = Counter(tag for label in labels for tag in tags_of(label))
        return np.array([min(tags_of(label), key=uses.__getitem__, default=NO_TAGS) for label in labels], object)
    return labels if task in ("", CLASSIFY) else np.full(len(labels), "all", object)


def describe_labels(labels: Sequence[str], counts: Sequence[int], task: str) -> str:
    """Return a line on labels that are tags or numbers, each of which so many images have."""
    if task == REGRESS:
        numbers = list(map(as_number, labels))
        mean = np.average(numbers, weights=counts)
        return f"Numbers from {min(numbers):g} to {max(numbers):g}, with a mean of {mean:.4g}."
    uses: Counter[str] = Counter()
    for label, count in zip(labels, counts, strict=True):
        uses.update(dict.fromkeys(tags_of(label), count))
    commonest = ", ".join(f"{tag} {count:,}" for tag, count in uses.most_common(12))
    return f"{counted(len(uses), 'tag')}, of which an image may have several: {commonest}."


def warn_of_unscored(manifest: Manifest) -> None:
    """Name the classes or the tags that only the training images have."""
    if manifest.task not in ("", CLASSIFY, MULTILABEL):
        return
    names_in = tags_of if manifest.task == MULTILABEL else lambda label: [label] if label else []
    learned, scored = (
        {name for label in set(manifest.labels[which & (manifest.roles <= Role.VAL)]) for name in names_in(label)}
        for which in (manifest.is_learned, manifest.is_scored)
    )
    if scored and (unscored := learned - scored):
        log.warning(
            "%s will be learned, but cannot be scored, since no held-out image has it: %s. That needs two images.",
            counted(len(unscored), "class", "classes"),
            _some(unscored),
        )


def _are_numbers_of_one_unit(labels: set[str]) -> bool:
    matches = [_WITH_A_UNIT.fullmatch(label) for label in labels]
    units = {match["unit"] for match in matches if match}
    return all(matches) and len(units) == 1


def _may_be_lists_of_ids(numbers: set[str]) -> bool:
    """As decimals, `1,2` and `2,3` would sooner or later be joined by one such as `2,1`."""
    pairs = [_TWO_IDS.fullmatch(own) for own in numbers if not own.isdecimal()]
    ascend = all(pair and int(pair[1]) < int(pair[2]) for pair in pairs)
    return ascend and bool(numbers & {pair[2] for pair in pairs if pair})


def _in_thousands(numbers: set[str]) -> str:
    """Return one of the numbers if all their separators could be those of thousands, and anything suggests that."""
    separated = sorted(own for own in numbers if "," in own or "." in own)
    if not separated or not all(map(_IN_THOUSANDS.fullmatch, separated)):
        return ""
    has_hundreds = any(abs(as_number(own)) >= 100 for own in numbers.difference(separated))
    return separated[0] if has_hundreds or "," in separated[0] else ""


def _some(labels: Iterable[str]) -> str:
    return first_few(sorted(labels), _NAMED)


def _two_readings(manifest: Manifest, finding: str, first: str, second: str) -> TwoTasks:
    return TwoTasks(f"{manifest.files.description} {finding}. Pass --task {first} or --task {second}.")
