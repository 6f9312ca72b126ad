"""An evaluation's `report.html`, and the picture of a segmenter's predictions."""

import contextlib

import numpy as np
from PIL import Image, ImageOps

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.masked import MaskedDataset
from dinov2_win.data.decoding import decode
from dinov2_win.data.label_masks import IGNORED, Legend
from dinov2_win.data.masked_views import read_labels
from dinov2_win.data.source import UnreadableImage
from dinov2_win.evaluation.findings import Findings
from dinov2_win.visualization import feature_maps, samples
from dinov2_win.visualization.image_grids import as_text, image_grid, to_image
from dinov2_win.visualization.page import Page
from dinov2_win.visualization.samples import Shown
from dinov2_win.visualization.tables import ClassTables

_MASK_EXAMPLES = 6
_MASK_PICTURE_SIDE = 280
_IGNORED_GRAY = 200


def build_page(
    title: str,
    verdict: list[str],
    facts: dict[str, list[str]],
    val: Dataset,
    findings: Findings,
    baseline: Findings | None,
) -> Page:
    """Return the report on `findings`, beside those on any baseline."""
    page = Page(title, verdict, facts, models=("Baseline", "This model"))
    page.classes = [ClassTables.of(findings.outcome, baseline.outcome if baseline else None)]
    pca_pictures = {}
    components = None
    for caption, own in zip(page.models, (baseline, findings)):
        if own is None:
            continue
        extractor = own.extractor
        if drawn := feature_maps.pca_picture(extractor, val, findings.outcome.indices, components):
            picture, components = drawn
            pca_pictures[caption] = as_text(picture)
        if own.features:
            bank, queries = map(Shown.of, own.features)
            decoding = extractor.preprocessing.decoding(extractor.limits.max_pixels)
            page.neighbors[caption] = samples.neighbor_rows(bank, queries, decoding)
    page.pictures[feature_maps.PCA_HEADING] = pca_pictures
    return page


def mask_picture(val: MaskedDataset, legend: Legend, models: list[Findings]) -> Image.Image:
    """Draw a row for each of a few images: itself, its true mask, and the mask that each of `models` predicts."""
    extractor = models[0].extractor
    max_pixels = extractor.limits.max_pixels
    colors = np.full((IGNORED + 1, 3), _IGNORED_GRAY, np.uint8)
    colors[: len(legend.names)] = legend.colors()
    indices = sorted(set.intersection(*(set(own.masks) for own in models)))

    rows = []
    for position in samples.evenly_spaced(len(indices), _MASK_EXAMPLES):
        index = indices[position]
        with contextlib.suppress(UnreadableImage):
            pixels = decode(val.images.source(index), extractor.preprocessing.decoding(max_pixels))
            truth = read_labels(val.mask(index), legend, pixels.shape[:2], max_pixels)
            predicted = [legend.decode(own.masks[index]) for own in models]
            row = [to_image(pixels), *(to_image(colors[labels]) for labels in (truth, *predicted))]
            rows.append([ImageOps.contain(picture, (_MASK_PICTURE_SIDE,) * 2, Image.Resampling.BOX) for picture in row])
    return image_grid(rows or [[Image.new("RGB", (1, 1))]])
