"""Runs side by side, for the terminal, for a table and for a report."""

import io
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import rich.box
import rich.console
import rich.table
import rich.text

from dinov2_win.config import OnResume, flatten, keys_with
from dinov2_win.data.manifest.csv_file import as_cell, write_table
from dinov2_win.evaluation.intervals import interval_over_seeds
from dinov2_win.evaluation.scores import Gain, Outcome
from dinov2_win.reports import curves
from dinov2_win.reports.page import Page, Table
from dinov2_win.storage.run_status import RunStatus

_WIDTH = 200  # of the terminal's tables, at most
# Settings that a resume may change do not shape the result, but for these.
_TELLING = {"train.dataset_path", "train.precision", "train.fp16_accumulation", "data.include", "data.exclude"}


@dataclass(eq=False)
class Standing:
    """A row of the comparison: a run, or a model that runs started from."""

    name: str
    recipe: str = ""
    remark: str = ""
    status: RunStatus | None = None
    outcome: Outcome | None = None
    image_size: int = 0
    start: "Standing | None" = None

    @property
    def weights(self) -> str:
        """The name by which a run's weights are read."""
        assert self.status, "Only a run has its own."
        return str(self.status.folder)

    def gain_over(self, other: "Standing | None") -> Gain | None:
        """Return the paired gain, if both have a score."""
        if other is None or other is self or self.outcome is None or other.outcome is None:
            return None
        return Gain.of(self.outcome, other.outcome)


class Comparison:
    """The `runs`, and their `starts`, all scored by one `measure` on the same images, if there is one."""

    def __init__(self, runs: list[Standing], starts: list[Standing], measure: str, overlap: str = "") -> None:
        self._runs = runs
        self._starts = starts
        self._measure = measure
        self._overlap = overlap
        self._scores = {own: own.outcome.score for own in (*starts, *runs) if own.outcome}
        self._best = max((run for run in runs if run.outcome), key=self._scores.__getitem__, default=None)
        self._gains = {run: gain for run in runs if (gain := run.gain_over(run.start))}
        self._tables = [
            table for table in (self._score_table(), self._seed_table(), self._settings_table()) if table.rows
        ]

    def verdict(self) -> list[str]:
        """Say whether any run has helped, and which is best."""
        best = self._best
        if best is None or best.outcome is None:
            return ["No run could be scored, so only their settings and curves are compared."]
        gains = list(self._gains.values())
        lines = []
        if gains and all(gain.interval.high < 0 for gain in gains):
            lines.append(
                "Every run is worse than the model that it started from. Keep that model, or try a lower rate."
            )
        elif gains and all(gain.points < 0 for gain in gains):
            lines.append("Every run scores below the model that it started from, though that may be noise for some.")
        elif gains and not any(gain.interval.low > 0 for gain in gains):
            lines.append("No run beats the model that it started from by more than noise.")
        sentence = f"The best run is {best.name}: {best.outcome.word} {best.outcome.score:.2f}%, by {self._measure}."
        lines.append(f"{sentence} Against its start: {self._gains[best]}." if best in self._gains else sentence)

        others = [(own, gain) for own in self._scores if (gain := own.gain_over(best))]
        if better := [own for own, gain in others if own in self._starts and own is not best.start and gain.points > 0]:
            lines.append(f"Yet {better[0].name} has {self._scores[better[0]]:.2f}% at {better[0].image_size} pixels.")
        if close := [own.name for own, gain in others if own in self._runs and gain.is_within_noise]:
            lines.append(f"Within noise of it: {'; '.join(close)}.")
        if len(self._runs) > 1:
            lines.append(
                "The best of several is flattered by that choice. A run's interval leaves out the luck of training."
            )
        return [*lines, *filter(None, [self._overlap])]

    def page(self, facts: dict[str, list[str]]) -> Page:
        """Return the report."""
        rows = {
            run.name: curves.with_speed(own.rows, own.config.global_batch) for run in self._runs if (own := run.status)
        }
        return Page("Comparison of runs", self.verdict(), facts, tables=self._tables, charts=curves.charts_of(rows))

    def as_text(self) -> str:
        """Return the tables and the verdict, for a terminal."""
        text = io.StringIO()
        console = rich.console.Console(file=text, width=_WIDTH, color_system=None, legacy_windows=False)
        for table in self._tables:
            shown = rich.table.Table(box=rich.box.ASCII2, title=table.heading, title_justify="left", show_edge=False)
            for column in table.columns:
                shown.add_column(rich.text.Text(column), overflow="fold")
            for row in table.rows:
                shown.add_row(*map(rich.text.Text, row))  # which keeps brackets from being taken for markup
            console.print(shown, "")
        return "\n".join([*(line.rstrip() for line in text.getvalue().splitlines()), *self.verdict()])

    def write(self, path: Path) -> None:
        """Write each model's figures as a table, in percent."""
        rows: list[dict[str, object]] = []
        for own in (*self._starts, *self._runs):
            row: dict[str, object] = {"model": as_cell(own.name), "remark": as_cell(_remark_on(own))}
            if own.outcome:
                row |= dict(zip(("score", "low", "high"), (own.outcome.score, *own.outcome.interval()), strict=True))
                row["image_size"] = own.image_size
            if gain := self._gains.get(own):
                row |= {"gain": gain.points, "gain_low": gain.interval.low, "gain_high": gain.interval.high}
            rows.append(row)
        write_table(
            path, ["model", "image_size", "score", "low", "high", "gain", "gain_low", "gain_high", "remark"], rows
        )

    def _score_table(self) -> Table:
        rows = []
        for own in (*self._starts, *self._runs):
            score = f"{own.outcome.score:.2f} ({own.outcome.interval()})" if own.outcome else ""
            against_best = "the best run" if own is self._best else _short(own.gain_over(self._best))
            size = str(own.image_size or "")
            rows.append([own.name, size, score, _short(self._gains.get(own)), against_best, _remark_on(own)])
        word = self._best.outcome.word if self._best and self._best.outcome else "Score"
        columns = ["Model", "Pixels", f"{word}, %", "Against its start", "Against the best run", "Remarks"]
        return Table("Scores, with paired 95% intervals", columns, rows).without_empty_columns()

    def _seed_table(self) -> Table:
        by_recipe = defaultdict(list)
        for run in (own for own in self._gains if own.recipe):
            by_recipe[run.recipe].append(run)
        rows = []
        for recipe, runs in ((name, own) for name, own in by_recipe.items() if len(own) > 1):
            scores = [self._scores[run] for run in runs]
            points, intervals = zip(*(self._gains[run] for run in runs), strict=True)
            gain = Gain(sum(points) / len(runs), interval_over_seeds(points, intervals))
            spread = f"{sum(scores) / len(runs):.2f} ({min(scores):.2f} to {max(scores):.2f})"
            rows.append([recipe, str(len(runs)), spread, _short(gain)])
        columns = ["Recipe", "Seeds", "Mean score (range)", "Against its start"]
        return Table("Recipes, with the luck of both the images and the seeds", columns, rows)

    def _settings_table(self) -> Table:
        """A recipe's seeds share a column."""
        statuses: dict[str, RunStatus] = {}
        for run in self._runs:
            if run.status:
                statuses.setdefault(run.recipe or run.name, run.status)
        values = [flatten(status.config) for status in statuses.values()]
        keys = sorted(keys_with(OnResume.FIXED) | _TELLING)
        rows = [[key, *(_as_setting(own[key]) for own in values)] for key in keys]
        return Table("The settings that differ", ["Setting", *statuses], [row for row in rows if len(set(row[1:])) > 1])


def _short(gain: Gain | None) -> str:
    if gain is None:
        return ""
    figures = f"{gain.points:+.2f} ({gain.interval.low:+.1f} to {gain.interval.high:+.1f})"
    return f"{figures}, noise" if gain.is_within_noise else figures


def _remark_on(standing: Standing) -> str:
    status = standing.status
    if standing.remark or not status or status.is_complete:
        return standing.remark
    return f"{'running' if status.is_running else 'paused'}, at step {status.step:,} of {status.config.total_steps:,}"


def _as_setting(value: object) -> str:
    return "auto" if value is None else str(value)
