"""What a run remembers of its teacher's scores, and what it tells the user about them."""

from dataclasses import dataclass

from dinov2_win.training.run_folder import BEST_TEACHER

_COLLAPSED_SPREAD = 0.02
_GRACE_PERIOD = 0.2  # of a run: fresh weights give all images nearly the same features, and need time to part them


@dataclass
class History:
    """The scores on one set of images at one size. Checkpoints store these fields, under these names."""

    best_file: str = BEST_TEACHER
    first_step: int = 0
    first: dict[str, float] | None = None
    latest: dict[str, float] | None = None
    best_top1: float = -1
    best_step: int = -1  # negative until a best teacher has been written
    latest_step: int | None = None  # the first release did not record it
    frozen_teacher_top1: float | None = None  # in distillation

    def add(self, step: int, scores: dict[str, float]) -> None:
        """Record the scores of `step`."""
        if self.first is None:
            self.first = scores
            self.first_step = step
        self.latest = scores
        self.latest_step = step

    def verdict(self, total_steps: int) -> str:
        """Say in a sentence or two whether training has helped."""
        if not self.first or not self.latest:
            return "The teacher has not been measured."
        if "knn_top1" not in self.latest:
            return (
                f"The effective rank went from {self.first['effective_rank']:.1f} to "
                f"{self.latest['effective_rank']:.1f}. "
                "That and the pictures are hints, not proof: give --val-data for a k-NN score."
            )
        start = f"at step {self.first_step}" if self.first_step else "before"
        end = "after" if self.latest_step in (None, total_steps) else f"at step {self.latest_step}"
        verdict = f"k-NN went from {self.first['knn_top1']:.2f}% {start} to {self.latest['knn_top1']:.2f}% {end}."
        if self.frozen_teacher_top1 is not None:
            verdict += f" The frozen teacher has {self.frozen_teacher_top1:.2f}%."
        if self.best_step >= 0:
            verdict += f" The best saved teacher has {self.best_top1:.2f}%, at step {self.best_step}: {self.best_file}."
        return verdict

    def warnings(self, progress: float) -> list[str]:
        """Return what is worrying about the latest scores, at `progress` from 0 to 1 through the run."""
        if not self.first or not self.latest:
            return []
        warnings = []
        if self.latest.get("knn_top1", 0) < self.first.get("knn_top1", 0):
            start = self.first["knn_top1"]
            warnings.append(f"k-NN is below its start ({start:.2f}%). If it stays there, lower optim.backbone_lr_mult.")

        spread = self.latest["eval_spread"]
        least_spread = self.first["eval_spread"] / 10
        if progress >= _GRACE_PERIOD:
            least_spread = max(least_spread, _COLLAPSED_SPREAD)
        is_healthy = spread >= least_spread  # false for NaN, too
        if not is_healthy:
            warnings.append(
                f"The features have collapsed: images all look alike to the teacher (spread {spread:.4f}). "
                "Try a lower optim.base_lr, a larger batch, or train.centering=sinkhorn_knopp."
            )
        return warnings
