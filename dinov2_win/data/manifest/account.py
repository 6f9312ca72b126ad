"""Telling the user how their data was understood, so that a mistake shows before hours are spent on it."""

import contextlib
import logging
import statistics
from collections import Counter

import numpy as np

from dinov2_win.data.datasets.dataset import UNLABELED, Dataset
from dinov2_win.data.images.formats import read_header
from dinov2_win.data.images.image_ref import UnreadableImage
from dinov2_win.data.images.raw_image import Header
from dinov2_win.data.listing import reasons
from dinov2_win.data.manifest.groups import SUBFOLDERS
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.manifest import NO_MASK, Manifest, Role
from dinov2_win.data.manifest.origin import in_words
from dinov2_win.data.manifest.targets import ANOMALY, MULTILABEL, REGRESS, SEGMENT, describe_labels
from dinov2_win.system import files, waiting
from dinov2_win.system.text import counted

log = logging.getLogger(__name__)

Account = dict[str, list[str]]  # lines, by their heading

_SAMPLED_HEADERS = 200
_CLASSES_NAMED = 12
_UNEVEN_FROM = 3  # times as many images in the largest class as in the smallest
_VERY_LARGE_SIDE = 2500
_SPLIT_WORDS = {Split.TRAIN: "for training", Split.VAL: "for validation", Split.TEST: "for a test"}


def account_of(manifest: Manifest, images: dict[str, Dataset], channels: int) -> Account:
    """Return lines on the files and on where each column comes from, and then on each part of the `images`."""
    account = {"Files": _describe_files(manifest)}
    account |= {heading: _describe_images(dataset, channels, manifest.task) for heading, dataset in images.items()}
    return {heading: [files.plain(line) for line in lines] for heading, lines in account.items()}


def announce(account: Account) -> None:
    """Print an account."""
    for heading, lines in account.items():
        log.info("%s: %s", heading, "\n  ".join(lines))


def _describe_files(manifest: Manifest) -> list[str]:
    is_used = manifest.is_used
    has_mask = is_used & (manifest.masks != NO_MASK)
    groups = len(np.unique(manifest.groups[is_used]))

    def origins(column: str) -> str:
        return in_words(manifest.origins[column])

    total = len(manifest.files) + len(manifest.others)
    lines = [f"{total:,} in {manifest.files.description}, with {counted(is_used.sum(), 'image')} in use."]
    if "file" in manifest.origins:
        lines.append(f"Their names: from {origins('file')}.")
    if "table" in manifest.origins:
        lines.append(f"Tables: {origins('table')}.")
    if any(question.column == "label" for question in manifest.questions):
        lines.append("Labels: not settled, and not needed here. `describe` shows the choices.")
    elif "label" in manifest.origins and any(manifest.labels[is_used]):
        lines.append(f"Labels: from {origins('label')}.")
    if manifest.task:
        good = f", with {manifest.good_label or 'every image'} as good" if manifest.task == ANOMALY else ""
        lines.append(f"Task: {manifest.task}{good}.")
    if has_mask.any():
        without = f" {(is_used & ~has_mask).sum():,} images have none." if (is_used & ~has_mask).any() else ""
        lines.append(f"Masks: {has_mask.sum():,}, from {origins('mask')}.{without}")
    if "group" in manifest.origins:
        subfolder = next(filter(None, manifest.group_keys.get(SUBFOLDERS, ())), "")
        example = f", such as {subfolder}" if subfolder else ""
        lines.append(f"Groups: {groups:,}, from {origins('group')}{example}. Each stays on one side, and counts once.")
    elif manifest.group_keys and manifest.is_learned.any():
        lines.append("Groups: no file has a copy, or anything else that joins it with another.")
    if "split" in manifest.origins and manifest.is_learned.any():
        counts = {
            words: np.count_nonzero(is_used & (manifest.splits == split)) for split, words in _SPLIT_WORDS.items()
        }
        shares = ", ".join(f"{count:,} {words}" for words, count in counts.items() if count)
        lines.append(f"Splits: {shares}, from {origins('split')}.")
    if manifest.task == SEGMENT and manifest.is_split_by_us and len(set(manifest.labels[is_used]) - {""}) > 1:
        lines.append("Where classes are scored instead of masks, others are held out, which --task classify shows.")
    if (
        manifest.scored_split is Split.VAL
        and manifest.is_scored.any()
        and manifest.is_in(Split.TEST, Role.DATA, Role.VAL).any()
    ):
        lines.append("The test split is neither learned from nor scored, unless `evaluate` or `fit` is given --test.")
    return lines + _describe_left_out(manifest)


def _describe_left_out(manifest: Manifest) -> list[str]:
    counts = Counter(manifest.left_out[~manifest.is_used])
    del counts[reasons.MASK]  # They have a line of their own.
    examples = {
        reason: manifest.files.name(int((manifest.left_out == reason).argmax())) for reason in list(counts)[:20]
    }
    for other in manifest.others:
        counts[other.reason] += 1
        examples.setdefault(other.reason, other.name)
    return [
        f"Left out: {counted(count, 'file')}, as {reason}, such as {examples[reason]}."
        for reason, count in counts.most_common()
        if reason in examples
    ]


def _describe_images(images: Dataset, channels: int, task: str) -> list[str]:
    lines = [f"{counted(len(images), 'image')} in {images.description}."]
    if pieces := " and ".join(word for key, word in (("frame", "frames"), ("x", "tiles")) if key in images.position(0)):
        blank = f" {images.blank_tiles:,} blank or no-data tiles are left out." if images.blank_tiles else ""
        lines.append(f"They are the {pieces} of larger files.{blank}")
    if task in (MULTILABEL, REGRESS) and images.classes:
        counts = np.bincount(images.labels(images.classes) + 1)[1:]
        lines.append(describe_labels(images.classes, counts.tolist(), task))
    elif len(images.classes) > 1:
        lines.append(_classes(images))
    if headers := _sample_headers(images, channels):
        lines.append(_sizes(headers, is_sample=len(images) > _SAMPLED_HEADERS))
        if statistics.median(max(header.width, header.height) for header in headers) >= _VERY_LARGE_SIDE:
            lines.append(
                "These images are very large, and a crop shrinks most of one to a few hundred pixels. If their fine "
                "detail matters, as in scenes and slides, cut them into tiles: add data.tile_size=512."
            )
    return lines


def _classes(images: Dataset) -> str:
    labels = images.labels(images.classes)
    classes = [images.class_titles.get(name, name) for name in images.classes]
    counts = np.bincount(labels[labels != UNLABELED])
    fewest, most = counts.argmin(), counts.argmax()
    if len(classes) <= _CLASSES_NAMED:
        line = f"{len(classes)} classes: {', '.join(f'{name} {count:,}' for name, count in zip(classes, counts))}."
    elif counts[fewest] == counts[most]:
        line = f"{len(classes):,} classes of {counted(counts[most], 'image')}, such as {classes[most]}."
    else:
        smallest, largest = (f"{classes[label]} with {counts[label]:,}" for label in (fewest, most))
        line = f"{len(classes):,} classes, from {smallest} to {largest}."
    if counts[most] >= _UNEVEN_FROM * counts[fewest]:
        line += f" They are uneven, by up to {counts[most] / counts[fewest]:.0f} to 1."
    if counts.sum() < len(images):
        line += f" {counted(len(images) - counts.sum(), 'image has', 'images have')} no class."
    return line


def _sample_headers(images: Dataset, channels: int) -> list[Header]:
    headers = []
    for index in np.unique(np.linspace(0, len(images) - 1, _SAMPLED_HEADERS).round().astype(int)).tolist():
        waiting.heartbeat()
        ref = images.ref(index)
        with contextlib.suppress(UnreadableImage):
            header = read_header(ref, channels)
            window = ref.window
            headers.append(header._replace(width=window.width, height=window.height) if window else header)
    return headers


def _sizes(headers: list[Header], is_sample: bool) -> str:
    by_area = sorted(headers, key=lambda header: header.width * header.height)
    smallest, median, largest = (
        f"{by_area[place].width} x {by_area[place].height}" for place in (0, len(headers) // 2, -1)
    )
    sizes = f"{median} pixels" if smallest == largest else f"from {smallest} to {largest} pixels, typically {median}"
    kinds = Counter(f"{header.bits}-bit {_bands(header.bands)}" for header in headers)
    depths = ", ".join(kind if len(kinds) == 1 else f"{count} {kind}" for kind, count in kinds.most_common(4))
    return f"Sizes{f', in a sample of {len(headers)}' if is_sample else ''}: {sizes}; {depths}."


def _bands(count: int) -> str:
    return {1: "gray", 3: "color"}.get(count, f"with {count} bands")
