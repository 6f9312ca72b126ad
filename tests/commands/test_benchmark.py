"""`benchmark` on the CPU, with a tiny model."""

import json
import time
from pathlib import Path

import pytest
from helpers import TINY, command_on_ranks
from torch.profiler import ProfilerActivity, profile, record_function

from dinov2_win.diagnostics.step_speed import summarize


@pytest.mark.parametrize(
    "sections", ["step", pytest.param("collectives memory scaling dry_run", marks=pytest.mark.slow)]
)
def test_the_benchmark_prints_and_writes_its_figures(sections):
    only = [f"--only={name}" for name in sections.split()]
    output = command_on_ranks(
        "benchmark", "--config", TINY, "--device", "cpu", "--rounds", 1, "--json", "out.json", *only
    )

    written = json.loads(Path("out.json").read_text())
    for name in sections.split():
        assert written[name]
        for row in written[name]:
            assert row["value"] > 0, row
            assert row["name"] in output
    assert not [row for row in written.get("step", []) if "compiled" in row["name"]]  # Nobody has asked for it.
    assert not written["simulated"]
    assert "projected" not in output


def test_a_profilers_events_are_counted_and_timed():
    """The events are the CPU's. A card's have the same form."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        for name in ("kernel", "Memcpy HtoD (Pinned -> Device)"):
            with record_function(name):
                time.sleep(0.001)
    events = {event.name: event for event in profiler.events()}

    activity = summarize(events.values())
    assert activity.launches == 2
    assert activity.busy_seconds == pytest.approx(events["kernel"].cpu_time_total / 1e6)
