"""`benchmark` on the CPU, with a tiny model."""

import json
from pathlib import Path

import pytest
from helpers import TINY, command


@pytest.mark.parametrize(
    "sections", ["step", pytest.param("collectives loader memory scaling balance dry_run", marks=pytest.mark.slow)]
)
def test_the_benchmark_prints_and_writes_its_figures(sections):
    only = [f"--only={name}" for name in sections.split()]
    output = command("benchmark", "--config", TINY, "--device", "cpu", "--rounds", 1, "--json", "out.json", *only)

    written = json.loads(Path("out.json").read_text())
    for name in sections.split():
        assert written[name]
        for row in written[name]:
            assert row["value"] > 0, row
            assert row["name"] in output
