"""The ways to fit a head on a frozen backbone. None of these modules imports torch before it is asked to fit."""

from dinov2_win.evaluation.probes.base import Probe
from dinov2_win.evaluation.probes.knn import KnnProbe
from dinov2_win.evaluation.probes.linear import LinearProbe
from dinov2_win.evaluation.probes.logreg import LogRegProbe
from dinov2_win.evaluation.probes.segmentation import SegmentationProbe

PROBES: list[type[Probe]] = [
    KnnProbe,
    LinearProbe,
    LogRegProbe,
    SegmentationProbe,
]
