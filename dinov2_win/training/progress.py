"""Telling the user how a run is going, and what holds it back: a bar in a console, plain lines anywhere else."""

import logging
import statistics
import sys
from collections import deque

import rich.progress
import torch

from dinov2_win.config import ResolvedConfig
from dinov2_win.distributed.context import DistContext
from dinov2_win.parallel.timing import StepTimes
from dinov2_win.system import events
from dinov2_win.system.logs import duration

log = logging.getLogger(__name__)

_WINDOW = 20  # the number of recent steps that times are averaged over
_LONG_STEP_SECONDS = 120  # with such steps, the user does not wait for a third before getting an estimate
_NOTABLE_SHARE = 0.15  # of a step


class Progress:
    """A context manager that shows the run's progress."""

    def __init__(self, dist_ctx: DistContext, config: ResolvedConfig, steps_done: int) -> None:
        self._dist_ctx = dist_ctx
        self._config = config
        self._steps_done = steps_done
        self._steps_seen = 0  # since this start
        self._has_estimated = False
        self._recent: deque[list[StepTimes]] = deque(maxlen=_WINDOW)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}", markup=False),
            disable=dist_ctx.local_rank > 0 or not sys.stdout.isatty(),
            transient=True,
        )
        self._task = self._bar.add_task("", total=config.total_steps, completed=steps_done)

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
            self._bar.console.show_cursor()  # a killed process could not restore it
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, times_by_rank: list[StepTimes], loss: float, write_line: bool) -> None:
        """Count one more step. With `write_line`, the log gets a line about it."""
        self._steps_done += 1
        self._steps_seen += 1
        if self._steps_seen == 2:
            self._recent.clear()  # the first step pays for starting up
        self._recent.append(times_by_rank)

        total_steps = self._config.total_steps
        is_last = self._steps_done == total_steps
        step_seconds = self.mean_times().iter_time
        speed = self._config.global_batch / step_seconds
        time_left = duration(step_seconds * (total_steps - self._steps_done))
        can_estimate = self._steps_seen > 2 or times_by_rank[0].iter_time > _LONG_STEP_SECONDS or is_last
        if can_estimate and not self._has_estimated:
            self._has_estimated = True
            log.info("Expected time: %s at %.1f images/s, plus evaluation.", time_left, speed)

        line = f"Step {self._steps_done}/{total_steps}  loss {loss:.4f}  {speed:.1f} images/s  {time_left} left"
        events.emit(events.Progress("Training", self._steps_done, total_steps), at_most_every=0 if is_last else 0.5)
        self._bar.update(self._task, completed=self._steps_done, description=line)
        if write_line:
            log.log(logging.INFO if self._bar.disable else logging.DEBUG, "%s", line)

        window_just_filled = self._steps_seen == _WINDOW + 1
        if window_just_filled or (is_last and self._steps_seen <= _WINDOW):
            self._explain_times()

    def mean_times(self, rank: int = 0) -> StepTimes:
        """Return one rank's times, averaged over the recent steps."""
        steps = [times_by_rank[rank] for times_by_rank in self._recent]
        return StepTimes._make(statistics.fmean(column) for column in zip(*steps))

    def _explain_times(self) -> None:
        times_by_rank = [self.mean_times(rank) for rank in range(self._dist_ctx.size)]
        times = times_by_rank[0]
        log.info(
            "A step takes %.3f s: data %.3f, compute %.3f, communication %.3f. The bottleneck is %s",
            times.iter_time,
            times.data_time,
            times.compute_time,
            times.communication_time,
            bottleneck(times_by_rank, self._dist_ctx.device),
        )


def bottleneck(times_by_rank: list[StepTimes], device: torch.device) -> str:
    """Name what limits the speed, and its remedy.

    All ranks are needed to tell, since one rank's slow loader or card looks like communication to the others.
    """
    step_seconds = max(times.iter_time for times in times_by_rank)
    loading = max(times.data_time for times in times_by_rank) / step_seconds
    least_waiting = min(times.communication_time for times in times_by_rank) / step_seconds
    most_waiting = max(times.communication_time for times in times_by_rank) / step_seconds

    if loading > max(_NOTABLE_SHARE, least_waiting):
        remedy = "Raise train.num_workers, move the images to a faster disk, or shrink very large ones once."
        return f"{_named('loading images', loading)} {remedy}"
    if least_waiting > _NOTABLE_SHARE:
        remedy = "A larger train.global_batch_size exchanges gradients less often. A faster slot would help too."
        return f"{_named('communication', least_waiting)} {remedy}"
    if most_waiting > 2 * _NOTABLE_SHARE:
        remedy = "A larger train.global_batch_size gives more micro-batches to share out by speed."
        return f"a slower rank, for which others wait {most_waiting:.0%} of a step. {remedy}"
    if device.type == "cuda":
        return "computation, as it should be. Only more cards or a smaller model would help much."
    return "computation, as it should be. A GPU would help most."


def _named(cost: str, share: float) -> str:
    if share > 0.5:
        return f"{cost} ({share:.0%} of a step)."
    return f"computation, but {cost} takes {share:.0%} of a step."
