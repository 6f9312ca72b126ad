"""Telling the user how a run is going: a bar in a console, plain lines anywhere else."""

import logging
import statistics
import sys
from collections import deque

import rich.progress

from dinov2_win.config import ResolvedConfig
from dinov2_win.distributed.context import DistContext
from dinov2_win.system.logs import duration
from dinov2_win.training.timing import Times, bottleneck

log = logging.getLogger(__name__)

_WINDOW = 20  # steps


class Progress:
    def __init__(self, dist_ctx: DistContext, config: ResolvedConfig, steps_done: int) -> None:
        self._dist_ctx, self._config, self._steps_done = dist_ctx, config, steps_done
        self._recent: deque[list[Times]] = deque(maxlen=_WINDOW)
        self._seen, self._estimated = 0, False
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

    def advance(self, ranks: list[Times], loss: float, worth_a_line: bool) -> None:
        """After each step, with every rank's times."""
        self._steps_done, self._seen = self._steps_done + 1, self._seen + 1
        if self._seen == 2:
            self._recent.clear()  # the first step pays for starting up
        self._recent.append(ranks)
        seconds, total = self.mean_times().iter_time, self._config.total_steps
        speed, left = self._config.global_batch / seconds, duration(seconds * (total - self._steps_done))
        if not self._estimated and (self._seen > 2 or ranks[0].iter_time > 120 or self._steps_done == total):
            self._estimated = True
            log.info("Expected time: %s at %.1f images/s, plus evaluation.", left, speed)
        line = f"Step {self._steps_done}/{total}  loss {loss:.4f}  {speed:.1f} images/s  {left} left"
        self._bar.update(self._task, completed=self._steps_done, description=line)
        if worth_a_line:
            log.log(logging.INFO if self._bar.disable else logging.DEBUG, "%s", line)
        if self._seen == _WINDOW + 1 or (self._seen <= _WINDOW and self._steps_done == total):
            self.explain_times()

    def mean_times(self, rank: int = 0) -> Times:
        return Times(*map(statistics.fmean, zip(*(ranks[rank] for ranks in self._recent))))

    def explain_times(self) -> None:
        verdict = bottleneck([self.mean_times(rank) for rank in range(self._dist_ctx.size)], self._dist_ctx.device)
        log.info(
            "A step takes %.3f s: data %.3f, compute %.3f, communication %.3f. The bottleneck is %s",
            *self.mean_times(),
            verdict,
        )
