"""A few lines on what a dataset holds, so that a mistake shows before hours are spent on it."""

import contextlib
import logging
import statistics
from collections import Counter

import numpy as np

from dinov2_win.data.datasets.dataset import UNLABELED, Dataset
from dinov2_win.data.datasets.duplicates import Copy, find_duplicates
from dinov2_win.data.formats import read_header
from dinov2_win.data.raw_image import Header
from dinov2_win.data.source import UnreadableImage
from dinov2_win.system import waiting

log = logging.getLogger(__name__)

_SAMPLED_HEADERS = 200
_CLASSES_NAMED = 12
_UNEVEN_FROM = 3  # times as many images in the largest class as in the smallest
_VERY_LARGE_SIDE = 2500


def describe(images: Dataset, channels: int) -> list[str]:
    """Return lines on the counts, the classes and the sizes of `images`."""
    lines = [f"{len(images):,} images in {images.description}."]
    if len(images.classes) > 1:
        lines.append(_classes(images))
    if headers := _sample_headers(images, channels):
        lines.append(_sizes(headers, is_sample=len(images) > _SAMPLED_HEADERS))
        if statistics.median(max(header.width, header.height) for header in headers) >= _VERY_LARGE_SIDE:
            lines.append(
                "These images are very large, and a crop shrinks most of one to a few hundred pixels. If their fine "
                "detail matters, as in scenes and slides, cut them into tiles: add data.tile_size=512."
            )
    if left_out := +images.left_out:
        lines.append(f"Left out: {', '.join(f'{count:,} {what}' for what, count in left_out.most_common(8))}.")
    return lines


def report_duplicates(train: Dataset, val: Dataset | None) -> str:
    """Log how many files are exact copies of others. Warn of those that both datasets have, and return that warning."""
    datasets = [train] if val is None else [train, val]
    sets, is_complete = find_duplicates(datasets)

    def name(copy: Copy) -> str:
        return datasets[copy.dataset].name(copy.position)

    findings = []
    for number, role in enumerate(["training", "validation"][: len(datasets)]):
        own_sets = [own for copies in sets if len(own := [copy for copy in copies if copy.dataset == number]) > 1]
        if own_sets:
            count = sum(len(copies) - 1 for copies in own_sets)
            findings.append(f"{count:,} among the {role} images, such as {' = '.join(map(name, own_sets[0][:2]))}")
    shared = [copies for copies in sets if copies[0].dataset != copies[-1].dataset]
    overlap = sum(copy.dataset for copies in shared for copy in copies)
    if shared:
        findings.append(f"{overlap:,} across the splits")
    log.info("Exact duplicates%s: %s.", "" if is_complete else ", in a partial search", "; ".join(findings) or "none")
    if not shared:
        return ""
    warning = (
        f"The splits overlap: {overlap} of the {len(datasets[1])} validation images are also training images, such as "
        f"{name(shared[0][-1])} = {name(shared[0][0])}. Scores on them flatter the model."
    )
    log.warning("%s", warning)
    return warning


def _classes(images: Dataset) -> str:
    classes = images.classes
    labels = images.labels(classes)
    counts = np.bincount(labels[labels != UNLABELED])
    fewest, most = counts.argmin(), counts.argmax()
    if len(classes) <= _CLASSES_NAMED:
        line = f"{len(classes)} classes: {', '.join(f'{name} {count:,}' for name, count in zip(classes, counts))}."
    else:
        smallest, largest = (f"{classes[label]} with {counts[label]:,}" for label in (fewest, most))
        line = f"{len(classes):,} classes, from {smallest} to {largest}."
    if counts[most] >= _UNEVEN_FROM * counts[fewest]:
        line += f" They are uneven, by up to {counts[most] / counts[fewest]:.0f} to 1."
    if counts.sum() < len(images):
        line += f" {len(images) - counts.sum():,} images have no class."
    return line


def _sample_headers(images: Dataset, channels: int) -> list[Header]:
    headers = []
    for index in np.unique(np.linspace(0, len(images) - 1, _SAMPLED_HEADERS).round().astype(int)).tolist():
        waiting.heartbeat()
        source = images.source(index)
        with contextlib.suppress(UnreadableImage):
            header = read_header(source, channels)
            window = source.window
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
