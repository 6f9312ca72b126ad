"""What the report of `fit` shows besides the scores: whether more labels would pay, and the worst mistakes."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from PIL import Image, ImageOps

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.transforms.preprocessing import as_viewed
from dinov2_win.evaluation.fitting.anomalies import AnomalyDetector, heat_map
from dinov2_win.evaluation.scores import Gain, Outcome
from dinov2_win.evaluation.tasks import Findings, SegmentationTask, Task
from dinov2_win.inference.heat_maps import painted
from dinov2_win.reports import evaluation_report
from dinov2_win.reports.charts import LineChart
from dinov2_win.reports.image_grids import as_text, to_image
from dinov2_win.reports.page import Page
from dinov2_win.reports.samples import Thumbnail, decode_readable

Curve = Sequence[tuple[int, Outcome]]  # by the number of training images, ascending

_MISTAKES = "The worst mistakes"
_SHOWN = 12
_MASKS_SHOWN = 4
_SIDE = 168  # of a picture, in pixels


def describe_curve(curve: Curve) -> list[str]:
    """Return a sentence on whether more labels would pay, if the curve can tell."""
    if len(curve) < 2:
        return []
    (fewer, before), (count, after) = curve[-2:]
    gain = Gain.of(after, before)
    advice = "More would probably pay." if gain.interval.low > 0 else "That does not show whether more would pay."
    return [f"On frozen features, going from {fewer:,} to {count:,} training images brought {gain}. {advice}"]


def extend(page: Page, task: Task, findings: Findings, curve: Curve) -> None:
    """Add the curve, and pictures of the validation images on which the model is most wrong."""
    outcome = findings.outcome
    if len(curve) > 1:
        series = [(count, own.score, *own.interval()) for count, own in curve]
        page.curve = LineChart.of(f"{outcome.word} on frozen features, %", series, x_title="training images")
    errors = outcome.errors()
    worst = [row for row in np.argsort(-errors, kind="stable")[:_SHOWN].tolist() if errors[row] > 0]
    if isinstance(task, SegmentationTask):
        if indices := outcome.indices[worst[:_MASKS_SHOWN]].tolist():
            picture = evaluation_report.mask_picture(task.val, task.legend, [findings], indices)
            page.pictures[_MISTAKES] = {"The image, its true mask, and this model’s": as_text(picture)}
        return
    page.galleries[_MISTAKES] = _gallery(task.val.images, findings, worst)
    if findings.val.patch_scores is not None:
        oddest = findings.val.patch_scores.amax(1).argsort(descending=True)[:_SHOWN].tolist()
        page.galleries["The oddest images, red where they are odd"] = _gallery(task.val.images, findings, oddest)


def _gallery(images: Dataset, findings: Findings, rows: list[int]) -> list[Thumbnail]:
    scored = findings.val
    assert scored.answers is not None, "A head for whole images has answers."
    preprocessing = findings.extractor.preprocessing
    thumbnails = []
    for row in rows:
        index = int(findings.outcome.indices[row])
        for pixels in decode_readable(
            images, [index], findings.extractor.decoding, max(_SIDE, preprocessing.image_size)
        ):
            if scored.patch_scores is not None:
                heat = heat_map(scored.patch_scores[row], preprocessing.image_size)
                threshold = cast(AnomalyDetector, findings.fitted.head).threshold
                pixels = painted(as_viewed(pixels, preprocessing), heat, threshold)
            picture = ImageOps.pad(to_image(pixels), (_SIDE, _SIDE), Image.Resampling.BICUBIC, color="white")
            caption = f"{scored.truth[row]}, taken for {scored.answers.labels[row]}"
            thumbnails.append(Thumbnail(as_text(picture), images.name(index), caption, relation="other"))
    return thumbnails
