"""Whether the teacher is getting better: k-NN where there are labels, hints where there are none."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from dinov2_win.config import ResolvedConfig
from dinov2_win.data.dataset import Dataset
from dinov2_win.errors import UserError
from dinov2_win.evaluation import health, knn
from dinov2_win.evaluation.features import FeatureExtractor, Features
from dinov2_win.evaluation.metrics import LabeledDataset
from dinov2_win.training.best_teacher import Best
from dinov2_win.training.run_folder import BEST_TEACHER

log = logging.getLogger(__name__)

_UNLABELED_IMAGES = 1000
_COLLAPSED_SPREAD = 0.02


@dataclass
class History:
    """Kept in checkpoints, one for each basis: scores on other images or at another size do not compare."""

    best_file: str
    first_step: int = 0
    first: dict[str, float] | None = None
    latest: dict[str, float] | None = None
    best_top1: float = -1
    best_step: int = -1
    latest_step: int | None = None  # the first release did not record it

    @property
    def best(self) -> Best:
        return Best(self.best_file, self.best_top1, self.best_step)

    @best.setter
    def best(self, best: Best) -> None:
        self.best_file, self.best_top1, self.best_step = best


class OnlineEvaluator:
    def __init__(self, config: ResolvedConfig, data: Dataset, val: Dataset | None, saved: dict[str, Any]) -> None:
        settings, self._total = config.evaluation, config.total_steps
        self.every = min(max(self._total // 10, 100), 5000) if settings.knn_every is None else settings.knn_every
        self.bank_data, self._rng = data, np.random.default_rng(0)
        self._val: LabeledDataset | None = None
        if val is None:
            self._bank_rows = self._some(np.arange(len(data)), min(settings.max_images, _UNLABELED_IMAGES))
        else:
            self._val = self._bank = LabeledDataset.of(val)
            if data.classes == val.classes and data.fingerprint != val.fingerprint:
                self._bank = LabeledDataset.of(data)
                bank_rows, query_rows = self._bank.indices, self._val.indices
            else:
                self.bank_data, (bank_rows, query_rows) = val, self._halves(self._val)
            self._bank_rows, self._query_rows = (self._some(r, settings.max_images) for r in (bank_rows, query_rows))
            sizes = (len(self._query_rows), len(self._bank_rows), self.bank_data.description)
            log.info("k-NN scores %d validation images against %d images of %s.", *sizes)
        view = (settings.max_images, settings.image_size, settings.crop_fraction)
        self.basis = repr((val and str(val.fingerprint), *view))
        first_release_basis = repr((val and val.fingerprint.listing, *view))
        self.histories = {
            self.basis if key == first_release_basis else key: History(**values) for key, values in saved.items()
        }
        self.history = self.histories.setdefault(self.basis, History(BEST_TEACHER))

    def due(self, step: int) -> bool:
        return self.every > 0 and (step % self.every == 0 or step == self._total)

    def measure(self, extractor: FeatureExtractor, step: int) -> tuple[dict[str, float], Features]:
        """Values to log, and the features of the bank."""
        bank = extractor.features(self.bank_data, self._bank_rows)
        values = {
            "effective_rank": health.effective_rank(bank.values),
            "eval_spread": float(health.spread(bank.values)),
        }
        history, report = self.history, f"effective rank {values['effective_rank']:.1f}"
        if self._val is None:
            log.info("Step %d: %s. Without --val-data this is a hint, not proof.", step, report)
        else:
            queries, labels = extractor.features(self._val.dataset, self._query_rows), self._bank.targets(bank.indices)
            scores = knn.classify(
                extractor.dist_ctx, bank.values, labels, queries, self._val, [knn.DEFAULT_K], knn.TEMPERATURE
            )
            values["knn_top1"] = top1 = scores[knn.DEFAULT_K]["top1"]
            log.info("Step %d: k-NN %.2f%%, %s.", step, top1, report)
        if history.first is None:
            history.first, history.first_step = values, step
        history.latest, history.latest_step = values, step
        for warning in warnings(history.first, values, step / self._total):
            log.warning("%s", warning)
        return values, bank

    def verdict(self) -> str:
        first, latest = self.history.first, self.history.latest
        if not (first and latest):
            return "The teacher has not been measured."
        if "knn_top1" not in latest:
            return (
                f"The effective rank went from {first['effective_rank']:.1f} to {latest['effective_rank']:.1f}. "
                "That and the pictures are hints, not proof: give --val-data for a k-NN score."
            )
        history = self.history
        start = f"at step {history.first_step}" if history.first_step else "before"
        end = "after" if history.latest_step in (None, self._total) else f"at step {history.latest_step}"
        verdict = f"k-NN went from {first['knn_top1']:.2f}% {start} to {latest['knn_top1']:.2f}% {end}."
        if history.best_step < 0:
            return verdict
        return (
            f"{verdict} The best saved teacher has {history.best_top1:.2f}%, "
            f"at step {history.best_step}: {history.best_file}."
        )

    def _some(self, rows: np.ndarray, limit: int) -> np.ndarray:
        return rows if len(rows) <= limit else np.sort(self._rng.choice(rows, limit, replace=False))

    def _halves(self, labeled: LabeledDataset) -> tuple[np.ndarray, np.ndarray]:
        """Of each class. A class's only image goes to the first."""
        classes = [self._rng.permutation(np.flatnonzero(labeled.labels == c)) for c in range(len(labeled.classes))]
        bank, queries = (np.sort(np.concatenate([rows[start::2] for rows in classes])) for start in (0, 1))
        if not len(queries):
            raise UserError(f"{labeled.dataset.description} needs two images in a class: one to find the other by.")
        return bank, queries


def warnings(first: dict[str, float], now: dict[str, float], progress: float) -> list[str]:
    found = []
    if now.get("knn_top1", 0) < first.get("knn_top1", 0):
        found.append(
            f"k-NN is below its start ({first['knn_top1']:.2f}%). If it stays there, lower optim.backbone_lr_mult."
        )
    # Fresh weights give all images nearly the same features, so a run from scratch gets time to part them.
    if not now["eval_spread"] >= max(first["eval_spread"] / 10, _COLLAPSED_SPREAD * (progress >= 0.2)):
        found.append(
            f"The features have collapsed: images all look alike to the teacher (spread {now['eval_spread']:.4f}). "
            "Try a lower optim.base_lr, a larger batch, or train.centering=sinkhorn_knopp."
        )
    return found
