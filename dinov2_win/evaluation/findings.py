"""What scoring one model has found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.metrics import LabeledFeatures
from dinov2_win.evaluation.outcomes import Outcome
from dinov2_win.evaluation.predictors import Ranking
from dinov2_win.evaluation.stored_model import StoredModel


@dataclass
class Findings:
    """One protocol's result for one backbone."""

    extractor: FeatureExtractor
    model: StoredModel
    outcome: Outcome
    details: dict[str, Any] = field(default_factory=dict)  # for results.json
    tests: Mapping[str, Outcome] = field(default_factory=dict)  # on further sets, by their names
    ranking: Ranking | None = None  # of a classifier, for the outcome's images
    features: tuple[LabeledFeatures, LabeledFeatures] | None = None  # of training and validation images, for pictures
    masks: dict[int, bytes] = field(default_factory=dict)  # a segmenter's, as PNG files, by index; on the main rank

    def as_results(self) -> dict[str, Any]:
        """Return the entries of results.json."""
        tests = {name: outcome.as_results() for name, outcome in self.tests.items()}
        size = self.extractor.preprocessing.image_size
        return self.outcome.as_results() | {"image_size": size, "tests": tests} | self.details
