"""Weighted k-NN, the quickest probe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dinov2_win.config.flags import Form, above_zero, flag, whole_number
from dinov2_win.evaluation.probes.base import Fitted, Probe

if TYPE_CHECKING:
    from dinov2_win.evaluation.features import FeatureExtractor
    from dinov2_win.evaluation.tasks import ClassificationTask


DEFAULT_K = 20  # the k of the headline score, unless only others are asked for


@dataclass(frozen=True, kw_only=True)
class KnnProbe(Probe):
    """The most similar training images vote."""

    name = "knn"
    title = "k-NN"

    ks: Sequence[int] = flag(
        (10, DEFAULT_K, 100, 200),
        "the numbers of neighbours that vote; each gets a score, and the main score uses 20, or else the first",
        "--nb-knn",
        "--nb_knn",
        form=Form.LIST,
        parse=whole_number(),
        metavar="K",
    )
    temperature: float = flag(0.07, "the lower it is, the more the nearest neighbours' votes count", parse=above_zero)
    shots: Sequence[int] = flag(
        (),  # The original's -1 stands for all.
        "also score with only this many training images of each class",
        "--n-per-class-list",
        form=Form.LIST,
        parse=int,
        metavar="N",
    )
    trials: int = flag(
        1, "average those over this many random choices", "--n-tries", parse=whole_number(1, 1000), metavar="N"
    )
    gather_on_cpu: bool = flag(False, "")  # The original's flag has no effect, since that is always so.

    def fit(self, task: ClassificationTask, extractor: FeatureExtractor, folder: Path) -> Fitted:
        from dinov2_win.evaluation.classification import knn

        train, val = (own.features(extractor) for own in (task.train, task.val))
        k = self.ks[0] if self.ks and DEFAULT_K not in self.ks else DEFAULT_K
        head = knn.fit(train, val, k, self.temperature)
        details = {"headline_k": k, "voters": len(train.values)}
        if self.ks:
            details |= knn.further_scores(extractor.dist_ctx, head, train, val, self)
        return Fitted(head, details, remark="" if k == DEFAULT_K else f"at k = {k}")
