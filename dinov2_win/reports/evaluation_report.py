"""An evaluation's `report.html`, and the picture of a segmenter's predictions."""

import contextlib
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.masked import MaskedDataset
from dinov2_win.data.images.decoding import decode
from dinov2_win.data.images.image_ref import UnreadableImage
from dinov2_win.data.images.label_masks import IGNORED, Legend
from dinov2_win.data.transforms.masked_views import read_labels
from dinov2_win.evaluation.labeled import LabeledFeatures
from dinov2_win.evaluation.tasks import Findings
from dinov2_win.reports import feature_maps, samples
from dinov2_win.reports.image_grids import as_text, image_grid, to_image
from dinov2_win.reports.page import ClassTables, Page
from dinov2_win.reports.samples import Shown

_MASK_EXAMPLES = 6
_MASK_PICTURE_SIDE = 280
_IGNORED_GRAY = 200


def scores_page(
    title: str, verdict: list[str], facts: dict[str, list[str]], findings: Findings, baseline: Findings | None
) -> Page:
    """Return the report on `findings`, beside those on any baseline."""
    page = Page(title, verdict, facts, models=("Baseline", "This model"))
    if findings.outcome.per_class():
        page.classes = [ClassTables.of(findings.outcome, baseline.outcome if baseline else None)]
    return page


def add_features(
    page: Page,
    val: Dataset,
    compared: tuple[Findings | None, Findings],
    neighbors: Sequence[tuple[LabeledFeatures, LabeledFeatures] | None],
) -> None:
    """Add pictures of the features of any baseline, and of the model."""
    pca_pictures = {}
    components = None
    for caption, own, features in zip(page.models, compared, neighbors, strict=True):
        if own is None:
            continue
        extractor = own.extractor
        if drawn := feature_maps.pca_picture(extractor, val, compared[1].outcome.indices, components):
            picture, components = drawn
            pca_pictures[caption] = as_text(picture)
        if features:
            bank, queries = map(Shown.of, features)
            page.neighbors[caption] = samples.neighbor_rows(bank, queries, extractor.decoding)
    page.pictures[feature_maps.PCA_HEADING] = pca_pictures


def mask_picture(
    val: MaskedDataset, legend: Legend, models: list[Findings], indices: Sequence[int] = ()
) -> Image.Image:
    """Draw a row for each of `indices`, or of a few images: itself, its true mask, and that of each of `models`."""
    extractor = models[0].extractor
    max_pixels = extractor.limits.max_pixels
    colors = np.full((IGNORED + 1, 3), _IGNORED_GRAY, np.uint8)
    colors[: len(legend.names)] = legend.colors()
    scored = sorted(set.intersection(*(set(own.val.masks) for own in models)))

    rows = []
    for index in indices or [scored[position] for position in samples.evenly_spaced(len(scored), _MASK_EXAMPLES)]:
        with contextlib.suppress(UnreadableImage):
            pixels = decode(val.images.ref(index), extractor.decoding)
            truth = read_labels(val.mask(index), legend, pixels.shape[:2], max_pixels)
            predicted = [legend.decode(own.val.masks[index]) for own in models]
            row = [to_image(pixels), *(to_image(colors[labels]) for labels in (truth, *predicted))]
            rows.append([ImageOps.contain(picture, (_MASK_PICTURE_SIDE,) * 2, Image.Resampling.BOX) for picture in row])
    return image_grid(rows or [[Image.new("RGB", (1, 1))]])
