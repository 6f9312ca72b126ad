"""The task of giving each image its tags or its number."""

import logging
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch

from dinov2_win.config.schema import Data
from dinov2_win.data.manifest.manifest import Manifest
from dinov2_win.data.manifest.targets import MULTILABEL, as_number, tags_of
from dinov2_win.errors import UserError
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.fitting.objectives import Number, NumberPredictor, Objective, TagPredictor, Tags
from dinov2_win.evaluation.labeled import LabeledDataset
from dinov2_win.evaluation.scored_data import ScoredSets
from dinov2_win.evaluation.scores import Outcome
from dinov2_win.evaluation.tasks import Scored, Task, open_parts
from dinov2_win.evaluation.value_scores import Regression, Tagging

log = logging.getLogger(__name__)


@dataclass
class ValueTask(Task[LabeledDataset]):
    """The `classes` of each part are its distinct labels, which the `objective` turns into targets."""

    objective: Objective

    @classmethod
    def open(cls, manifest: Manifest, sets: ScoredSets, settings: Data, channels: int) -> "ValueTask":
        """Return the task that a manifest holds."""
        train, val, tests = open_parts(manifest, sets, settings, channels, LabeledDataset.with_own_labels)
        if manifest.task != MULTILABEL:
            numbers = _numbers(train, train.indices)
            return cls(train, val, Number(float(numbers.mean()), float(numbers.std()) or 1.0), tests=tests)
        learned, scored = ({tag for label in part.classes for tag in tags_of(label)} for part in (train, val))
        if not learned:
            raise UserError(f"No training image of {manifest.files.description} has a tag.")
        if unknown := sorted(scored - learned):
            log.warning("No training image has these tags, which therefore do not count: %s.", ", ".join(unknown[:10]))
        return cls(train, val, Tags(sorted(learned)), tests=tests)

    def score(
        self,
        head: TagPredictor | NumberPredictor,
        extractor: FeatureExtractor,
        part: LabeledDataset,
        keeps_masks: bool = False,
    ) -> Scored:
        own = part.features(extractor, head.kind)
        indices = own.features.indices
        is_tagging = self.objective.task == MULTILABEL
        truth = self.objective.targets(part.classes)[own.targets].numpy() if is_tagging else _numbers(part, indices)
        names = self.objective.names
        predicted = head.outputs(own.values).double().numpy()
        outcome = (Tagging if is_tagging else Regression)(names, indices, part.images.groups[indices], truth, predicted)
        answers = self.finished_head(head, outcome).answers(own.features, names, torch.device("cpu"))
        return Scored(outcome, answers, part.label_texts(indices))

    def for_predicting(self) -> dict[str, Any]:
        return {"classes": self.objective.names, "task": self.objective.task}

    def finished_head(self, head: Any, outcome: Outcome) -> Any:
        if not isinstance(head, NumberPredictor):
            return head
        return replace(head, typical_error=cast(Regression, outcome).mae)


def _numbers(part: LabeledDataset, indices: np.ndarray) -> np.ndarray:
    return np.array([[as_number(label)] for label in part.classes])[part.labels[indices, 0]]
