"""The `benchmark` command."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dinov2_win.commands.launching import OnDevices
from dinov2_win.config import build_config
from dinov2_win.config.flags import Form, flag, whole_number
from dinov2_win.config.loading import preset_name
from dinov2_win.config.validation import check_image_settings, check_method_settings
from dinov2_win.diagnostics.machine import describe_machine
from dinov2_win.diagnostics.measurement import format_table
from dinov2_win.diagnostics.suite import DEFAULT_SECTIONS, SECTIONS, Suite, as_projections
from dinov2_win.system import files, gpus, outputs
from dinov2_win.system.events import Finished

log = logging.getLogger(__name__)

JSON_VERSION = 1


def _holds_figures(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(content, dict) and list(content)[:2] == ["version", "machine"]


_FIGURES = outputs.Kind("a benchmark's figures", _holds_figures, "Choose another --json.")


@dataclass(frozen=True, kw_only=True)
class BenchmarkRequest(OnDevices):
    """Measure collectives, the training step, memory and scaling on this machine, side by side."""

    name = "benchmark"

    config: str = flag("vits14", "the model to measure", "--config", "--config-file", metavar="NAME|PATH")
    json: str = flag("benchmark.json", "where to write the figures", metavar="FILE")
    only: Sequence[str] = flag((), "may repeat (default: all but dry_run)", form=Form.REPEATED, choices=list(SECTIONS))
    rounds: int | None = flag(
        None, "timings behind each median (default: 3, on a GPU 15)", parse=whole_number(), metavar="N"
    )

    def run(self) -> Finished:
        from_file, from_cli = self.layers()
        json_path = files.writable_file(self.json, (".json",))
        outputs.check_replaceable(json_path, _FIGURES)
        config = build_config(from_file, from_cli)
        check_image_settings(config)
        check_method_settings(config, preset_name(self.config))

        options = self.launch_options(config)
        ranks = max(2, options.ranks)
        device = self.device
        if device == "auto":
            device = "cuda" if gpus.visible_gpu_count() else "cpu"
        connection = replace(options.connection, device=device)
        rounds = self.rounds or (15 if device == "cuda" else 3)

        settings = " ".join([self.config, *self.overrides])
        machine = describe_machine() | {"Measured on": f"{device}, with {settings}"}
        for heading, text in machine.items():
            log.info("%s: %s", heading, text)

        is_simulated = device == "cuda" and any(gpus.is_simulated(gpu.name) for gpu in gpus.find_gpus())
        if is_simulated:
            log.info("These cards are simulated. Their times are projections, and not measurements of a GPU.")

        results: dict[str, object] = {"version": JSON_VERSION, "machine": machine, "simulated": is_simulated}
        with (
            outputs.guarded(json_path.parent, config.data.wait_seconds),
            outputs.claimed(json_path, _FIGURES),
            files.scratch_folder() as scratch,
        ):
            suite = Suite(config, from_cli, connection, ranks, rounds, Path(scratch))
            for name in self.only or DEFAULT_SECTIONS:
                rows = SECTIONS[name](suite)
                if is_simulated:
                    rows = as_projections(name, rows)
                log.info("%s", format_table(name, rows))
                results[name] = [row._asdict() for row in rows]
                files.write_atomically(json_path, json.dumps(results, indent=2))  # kept even if a later section fails
        log.info("Wrote %s.", json_path)
        return Finished(files.plain(json_path))
