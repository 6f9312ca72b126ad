"""The sections of `benchmark`, and the images that it loads. Only the ranks of each measurement import torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dinov2_win.config import Config, with_values
from dinov2_win.config.loading import Settings
from dinov2_win.diagnostics.measurement import Row
from dinov2_win.distributed.placement import Connection
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch

IMAGENET_SIZE = (500, 375)  # the usual width and height of its photos

_NOISE_AMPLITUDES = {128: 90, 32: 40, 8: 25, 2: 12}  # in gray levels, by the size of the noise's cells in pixels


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
    connection: Connection
    ranks: int
    rounds: int
    scratch: Path

    def collectives(self) -> list[Row]:
        """Time the collectives of each backend."""
        return self._launch("scaling:measure_collectives", 5 * self.rounds, ranks=self.ranks)[0]

    def step(self) -> list[Row]:
        """Time each way to take a step on one rank."""
        config = self._step_config()
        return self._launch("step_speed:measure_step_speed", config, self._photos(), self.rounds, ranks=1)[0]

    def memory(self) -> list[Row]:
        """Measure the peak memory of a step."""
        cases = list(_ONE_RANK_CASES)
        if self.connection.device == "cuda":
            cases.append(MemoryCase(self.ranks, "fsdp", activation_checkpointing=True))
        rows = []
        for case in cases:
            config = case.applied_to(self._step_config())
            gib_by_rank = self._launch("training_step:measure_peak_gib", config, self._photos(), ranks=case.ranks)
            if None not in gib_by_rank:
                rows.append(Row(case.label, max(filter(None, gib_by_rank)), "GiB"))
        return rows

    def scaling(self) -> list[Row]:
        """Time several ranks under each strategy."""
        config = with_values(self._step_config(cpu_batch_size=2), {"train.compile": bool(self.config.train.compile)})
        return self._launch("scaling:measure_scaling", config, self._photos(), 2 * self.rounds, ranks=self.ranks)[0]

    def dry_run(self) -> list[Row]:
        """Give the planner's estimates for a GPU. Nothing is trained, so no GPU is needed."""
        cases = [
            *_ONE_RANK_CASES,
            MemoryCase(2, "fsdp", activation_checkpointing=True),
            MemoryCase(2, "fsdp_full", activation_checkpointing=True),
        ]
        (estimates,) = self._launch("training_step:estimate_peaks_gib", self.config, cases, ranks=1, device="cpu")
        return [Row(f"{case.label}, estimated", gib, "GiB") for case, gib in zip(cases, estimates, strict=True)]

    def _step_config(self, cpu_batch_size: int = 8) -> Config:
        """Return the config to measure. A CPU gets the lighter settings at which other trainers are compared."""
        if self.connection.device == "cuda":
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

    def _launch(self, name: str, *arguments: Any, ranks: int, device: str | None = None) -> list[Any]:
        """Call a "module:function" of this package in new ranks, and return the result of each."""
        connection = replace(self.connection, device=device or self.connection.device)
        return launch(f"{__package__}.{name}", *arguments, options=Launch(ranks, connection=connection))


SECTIONS: dict[str, Callable[[Suite], list[Row]]] = {
    "collectives": Suite.collectives,
    "step": Suite.step,
    "memory": Suite.memory,
    "scaling": Suite.scaling,
    "dry_run": Suite.dry_run,
}
DEFAULT_SECTIONS = [name for name in SECTIONS if name != "dry_run"]

_TIMED_ON_THE_DEVICE = ("collectives", "step", "scaling")


def as_projections(section: str, rows: list[Row]) -> list[Row]:
    """Mark those of a section's rows that rest on a card's times. Memory and counts are exact on a simulated one."""
    if section not in _TIMED_ON_THE_DEVICE:
        return rows
    return [row._replace(projected=row.unit != "launches") for row in rows]


def write_photos(folder: Path, size: tuple[int, int], count: int) -> Path:
    """Write `count` JPEGs of the given width and height into `folder`, and return it."""
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        _noise_image(size, seed=index).save(folder / f"{index}.jpg", quality=90)
    return folder


def _noise_image(size: tuple[int, int], seed: int) -> Image.Image:
    """Return an image with detail at every scale, since a smooth one would decode faster than a camera's."""
    width, height = size
    rng = np.random.default_rng(seed)
    pixels = np.full((height, width, 3), 128, np.float32)
    for cell, amplitude in _NOISE_AMPLITUDES.items():
        noise = rng.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        enlarged = Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)
        pixels += (np.asarray(enlarged, np.float32) - 128) * (amplitude / 128)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
