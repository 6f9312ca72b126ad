"""The sections of `benchmark`. Each measurement runs in processes of its own, so this file does not import torch."""

import pkgutil
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dinov2_win.config import Config, build_config, find_config, read_settings, with_values
from dinov2_win.config.loading import Settings
from dinov2_win.diagnostics.photos import many_files, write_photos
from dinov2_win.diagnostics.rows import Row
from dinov2_win.distributed.placement import Connection
from dinov2_win.launch.launcher import Launch, launch

USUAL = ("collectives", "loader", "step", "memory", "scaling", "balance")
SECTIONS = (*USUAL, "dry_run", "index")


@dataclass
class Suite:
    layers: tuple[Settings, Settings]  # the config file's settings, and the command line's
    device: str
    ranks: int
    rounds: int
    scratch: Path

    def collectives(self) -> list[Row]:
        return self._on(self.ranks, "collectives:measure", self.rounds)[0]

    def loader(self) -> list[Row]:
        return self._on(1, "loading:measure", self._config(8), self.scratch, self.rounds, device="cpu")[0]

    def step(self) -> list[Row]:
        return self._on(1, "steps:variants", self._config(8), self._photos(), self.rounds)[0]

    def memory(self) -> list[Row]:
        cases = [(1, "ddp", False), (1, "ddp", True)] + [(self.ranks, "fsdp", True)] * (self.device == "cuda")
        return [
            Row(
                _label(ranks, *how),
                max(self._on(ranks, "steps:peak_memory", self._config(8), self._photos(), *how)),
                "GiB",
            )
            for ranks, *how in cases
        ]

    def scaling(self) -> list[Row]:
        jobs = ((self._config(2), self._photos(), strategy, 2 * self.rounds) for strategy in ("ddp", "fsdp"))
        return [row for job in jobs for row in self._on(self.ranks, "steps:scaling", *job)[0]]

    def balance(self) -> list[Row]:
        return self._on(2, "steps:balancing", _preset("demo"), self.rounds, device="cpu")[0]

    def dry_run(self) -> list[Row]:
        """The planner's estimates for a GPU. Nothing is trained, so no GPU is needed."""
        cases = [(1, "ddp", False), (1, "ddp", True), (2, "fsdp", True), (2, "fsdp_full", True)]
        estimates = self._on(1, "steps:estimated_memory", build_config(*self.layers), cases, device="cpu")[0]
        return [Row(f"{_label(*case)}, estimated", gib, "GiB") for case, gib in zip(cases, estimates, strict=True)]

    def index(self) -> list[Row]:
        """Two ranks with two workers each."""
        folders = {count: many_files(self.scratch, count) for count in (100_000, 1_000_000)}
        found: dict[int, list[tuple[float, float, float]]] = {count: [] for count in folders}
        for _ in range(self.rounds):
            for count, folder in folders.items():
                seconds, index, everything = zip(*self._on(2, "loading:first_batch", self._config(8), folder))
                found[count].append((max(seconds), sum(index) / 1e6, sum(everything) / 1e6))
        names = (("time to the first batch", "s"), ("index in all processes", "MB"), ("all processes", "MB"))
        return [
            Row(f"{count:,} files, {name}", statistics.median(values), unit)
            for count in found
            for (name, unit), values in zip(names, zip(*found[count]))
        ]

    def _config(self, cpu_batch: int) -> Config:
        """On a CPU, a smaller batch, and centring without stochastic depth, as peers are compared."""
        config = build_config(*self.layers)
        lighter = {"train.batch_size_per_gpu": cpu_batch, "student.drop_path_rate": 0, "train.centering": "centering"}
        changes = {key: value for key, value in lighter.items() if self.device == "cpu" and key not in self.layers[1]}
        return with_values(config, changes | {"train.global_batch_size": None})

    def _photos(self) -> Path:
        folder = self.scratch / "photos"
        return folder if folder.exists() else write_photos(folder, (500, 375), 64)

    def _on(self, ranks: int, entry: str, *arguments: Any, device: str | None = None) -> list[Any]:
        parallel = build_config(*self.layers).parallel
        connection = Connection(
            device or self.device, parallel.backend, None, parallel.timeout, parallel.stream_signals
        )
        return launch(_measure_on_rank, entry, *arguments, options=Launch(ranks, connection=connection))


def _measure_on_rank(dist_ctx: Any, entry: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(f"dinov2_win.diagnostics.{entry}")(dist_ctx, *arguments)


def _preset(name: str) -> Config:
    return build_config(read_settings(find_config(name)))


def _label(ranks: int, strategy: object, activation_checkpointing: object) -> str:
    return ("one rank" if ranks == 1 else f"each of {ranks}, {strategy}") + (
        ", checkpointing" if activation_checkpointing else ""
    )
