"""The sections of `benchmark`. Each measurement runs in ranks of its own, and only those import torch."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar, TypeVarTuple

from dinov2_win.config import Config, build_config, find_config, read_settings, with_values
from dinov2_win.config.loading import Settings
from dinov2_win.diagnostics.measurement import Row
from dinov2_win.diagnostics.synthetic_photos import IMAGENET_SIZE, write_many_files, write_photos
from dinov2_win.distributed.placement import Connection
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch

if TYPE_CHECKING:
    from dinov2_win.distributed.context import DistContext

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class MemoryCase(NamedTuple):
    """A way to train whose memory is measured or estimated."""

    ranks: int
    strategy: str
    activation_checkpointing: bool

    @property
    def label(self) -> str:
        """The name of its row."""
        label = "one rank" if self.ranks == 1 else f"each of {self.ranks}, {self.strategy}"
        return f"{label}, checkpointing" if self.activation_checkpointing else label

    def applied_to(self, config: Config) -> Config:
        """Return `config` with these choices, and with one micro-batch in a pass."""
        settings = {
            "parallel.strategy": self.strategy,
            "train.activation_checkpointing": self.activation_checkpointing,
            "train.images_per_forward": config.train.batch_size_per_gpu,
            "train.compile": False,
        }
        return with_values(config, settings)


_ONE_RANK_CASES = (
    MemoryCase(1, "ddp", activation_checkpointing=False),
    MemoryCase(1, "ddp", activation_checkpointing=True),
)


@dataclass
class Suite:
    """Has a method for each section. Those with quick or noisy timings take a multiple of `rounds`."""

    config: Config
    cli_settings: Settings  # what the command line set
    device: str
    ranks: int
    rounds: int
    scratch: Path

    def collectives(self) -> list[Row]:
        """Time the collectives of each backend."""
        return self._launch(_collectives_on_rank, 5 * self.rounds, ranks=self.ranks)[0]

    def loader(self) -> list[Row]:
        """Time the work of a loader worker."""
        config = self._step_config()
        return self._launch(_loading_on_rank, config, self.scratch, 2 * self.rounds, ranks=1, device="cpu")[0]

    def step(self) -> list[Row]:
        """Time each way to take a step on one rank."""
        return self._launch(_step_speed_on_rank, self._step_config(), self._photos(), self.rounds, ranks=1)[0]

    def memory(self) -> list[Row]:
        """Measure the peak memory of a step."""
        cases = list(_ONE_RANK_CASES)
        if self.device == "cuda":
            cases.append(MemoryCase(self.ranks, "fsdp", activation_checkpointing=True))
        rows = []
        for case in cases:
            config = case.applied_to(self._step_config())
            gib_by_rank = self._launch(_peak_gib_on_rank, config, self._photos(), ranks=case.ranks)
            if None not in gib_by_rank:
                rows.append(Row(case.label, max(filter(None, gib_by_rank)), "GiB"))
        return rows

    def scaling(self) -> list[Row]:
        """Time several ranks under each strategy."""
        config = with_values(self._step_config(cpu_batch_size=2), {"train.compile": bool(self.config.train.compile)})
        return self._launch(_scaling_on_rank, config, self._photos(), 2 * self.rounds, ranks=self.ranks)[0]

    def balance(self) -> list[Row]:
        """Time two ranks of unequal speed, with and without load balancing."""
        demo = build_config(read_settings(find_config("demo")))
        return self._launch(_balancing_on_rank, demo, 3 * self.rounds, ranks=2, device="cpu")[0]

    def dry_run(self) -> list[Row]:
        """Give the planner's estimates for a GPU. Nothing is trained, so no GPU is needed."""
        cases = [
            *_ONE_RANK_CASES,
            MemoryCase(2, "fsdp", activation_checkpointing=True),
            MemoryCase(2, "fsdp_full", activation_checkpointing=True),
        ]
        return self._launch(_estimates_on_rank, self.config, cases, ranks=1, device="cpu")[0]

    def index(self) -> list[Row]:
        """Measure what it costs two ranks to open very large folders."""
        folders = {count: write_many_files(self.scratch, count) for count in (100_000, 1_000_000)}
        samples: dict[str, list[Row]] = {}  # each row of the result, as it came out in each round
        for _ in range(self.rounds):
            for count, folder in folders.items():
                for row in self._launch(_indexing_on_rank, self._step_config(), folder, ranks=2)[0]:
                    samples.setdefault(f"{count:,} files, {row.name}", []).append(row)
        return [Row(name, statistics.median(row.value for row in rows), rows[0].unit) for name, rows in samples.items()]

    def _step_config(self, cpu_batch_size: int = 8) -> Config:
        """Return the config to measure. A CPU gets the lighter settings at which other trainers are compared."""
        if self.device == "cuda":
            return self.config
        lighter = {
            "train.batch_size_per_gpu": cpu_batch_size,
            "student.drop_path_rate": 0,
            "train.centering": "centering",
        }
        changes = {key: value for key, value in lighter.items() if key not in self.cli_settings}
        return with_values(self.config, changes | {"train.global_batch_size": None})

    def _photos(self) -> Path:
        folder = self.scratch / "photos"
        if not folder.exists():
            write_photos(folder, IMAGENET_SIZE, count=64)
        return folder

    def _launch(
        self,
        entry: Callable[["DistContext", *Arguments], Result],
        *arguments: *Arguments,
        ranks: int,
        device: str | None = None,
    ) -> list[Result]:
        """Call `entry` in new ranks, and return the result of each."""
        parallel = self.config.parallel
        connection = Connection(
            device=device or self.device,
            backend=parallel.backend,
            timeout=parallel.timeout,
            stream_signals=parallel.stream_signals,
        )
        return launch(entry, *arguments, options=Launch(ranks, connection=connection))


SECTIONS: dict[str, Callable[[Suite], list[Row]]] = {
    "collectives": Suite.collectives,
    "loader": Suite.loader,
    "step": Suite.step,
    "memory": Suite.memory,
    "scaling": Suite.scaling,
    "balance": Suite.balance,
    "dry_run": Suite.dry_run,
    "index": Suite.index,
}
DEFAULT_SECTIONS = [name for name in SECTIONS if name not in ("dry_run", "index")]

_TIMED_ON_THE_DEVICE = ("collectives", "step", "scaling")


def as_projections(section: str, rows: list[Row]) -> list[Row]:
    """Mark those of a section's rows that rest on a card's times. Memory and counts are exact on a simulated one."""
    if section not in _TIMED_ON_THE_DEVICE:
        return rows
    return [row._replace(projected=row.unit != "launches") for row in rows]


def _collectives_on_rank(dist_ctx: "DistContext", rounds: int) -> list[Row]:
    from dinov2_win.diagnostics.collectives import measure_collectives

    return measure_collectives(dist_ctx, rounds)


def _loading_on_rank(dist_ctx: "DistContext", config: Config, scratch: Path, rounds: int) -> list[Row]:
    from dinov2_win.diagnostics.data_loading import measure_loading

    return measure_loading(dist_ctx, config, scratch, rounds)


def _step_speed_on_rank(dist_ctx: "DistContext", config: Config, photos: Path, rounds: int) -> list[Row]:
    from dinov2_win.diagnostics.step_speed import measure_step_speed

    return measure_step_speed(dist_ctx, config, photos, rounds)


def _peak_gib_on_rank(dist_ctx: "DistContext", config: Config, photos: Path) -> float | None:
    from dinov2_win.diagnostics.training_step import measure_peak_gib

    return measure_peak_gib(dist_ctx, config, photos)


def _scaling_on_rank(dist_ctx: "DistContext", config: Config, photos: Path, rounds: int) -> list[Row]:
    from dinov2_win.diagnostics.scaling import measure_scaling

    return measure_scaling(dist_ctx, config, photos, rounds)


def _balancing_on_rank(dist_ctx: "DistContext", config: Config, rounds: int) -> list[Row]:
    from dinov2_win.diagnostics.scaling import measure_balancing

    return measure_balancing(dist_ctx, config, rounds)


def _estimates_on_rank(_dist_ctx: "DistContext", config: Config, cases: list[MemoryCase]) -> list[Row]:
    from dinov2_win.diagnostics.training_step import estimate_peak_gib

    rows = []
    for case in cases:
        gib = estimate_peak_gib(config, case.ranks, case.strategy, case.activation_checkpointing)
        rows.append(Row(f"{case.label}, estimated", gib, "GiB"))
    return rows


def _indexing_on_rank(dist_ctx: "DistContext", config: Config, folder: Path) -> list[Row]:
    from dinov2_win.diagnostics.data_loading import measure_indexing

    return measure_indexing(dist_ctx, config, folder)
