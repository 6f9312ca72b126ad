"""The options that say where a command runs: which cards, how many ranks, which machines, or Slurm."""

import dataclasses
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from dinov2_win.commands.base import Configured
from dinov2_win.commands.datasets import ReadsData
from dinov2_win.commands.spelling import to_words
from dinov2_win.config import Config
from dinov2_win.config.flags import flag, whole_number
from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.specs import sources_of
from dinov2_win.data.manifest.filters import matching
from dinov2_win.data.manifest.sources import list_source
from dinov2_win.distributed.placement import Connection, Placement, inherited_placement, parse_address
from dinov2_win.errors import UserError
from dinov2_win.launch import slurm
from dinov2_win.launch.options import Launch
from dinov2_win.system import gpus, logs

log = logging.getLogger(__name__)

_EXAMPLE = "For example: --nnodes 2 --node-rank 0 --dist-url 192.168.1.10:29500"
_WITHOUT_SLURM = {
    "ngpus": " Without Slurm, --nproc and --gpus choose the cards.",
    "timeout": " Without Slurm, --stop-at pauses a run, and parallel.timeout limits waiting.",
}


def device_flag() -> Any:
    """Return the option `--device`."""
    return flag(
        "auto",
        "cuda is an NVIDIA GPU, cpu the processor, and auto a GPU if there is one",
        choices=("auto", "cuda", "cpu"),
    )


@dataclass(frozen=True, kw_only=True)
class OnDevices(Configured):
    """A request that runs on ranks of this machine."""

    heading: ClassVar[str] = "devices"

    nproc: int | None = flag(
        None,
        "how many processes share the work (default: one for each GPU that helps)",
        parse=whole_number(1, 256),
        metavar="N",
    )
    gpus: str | None = flag(None, "which GPUs to use, numbered as by nvidia-smi (default: all)", metavar="0,2")
    device: str = device_flag()

    def launch_options(self, config: Config, most_ranks: int | None = None) -> Launch:
        """Return the options of `launch`. `most_ranks` limits the default number of ranks, but not a given one."""
        if self.gpus is not None:
            _choose_gpus(self.gpus)
        available = 1 if self.device == "cpu" else max(1, gpus.visible_gpu_count())
        ranks = self.nproc or min(available, most_ranks or available)
        if self.nproc is None and ranks < available:
            log.info("Using %d of the %d cards: a step has no work for more.", ranks, available)

        parallel = config.parallel
        connection = Connection(
            self.device,
            backend=parallel.backend,
            timeout=parallel.timeout,
            wait_seconds=config.data.wait_seconds,
            stream_signals=parallel.stream_signals,
        )
        options = Launch(ranks, connection=connection, inherited=self.inherited_placement())
        options.chooses_cards = self.gpus is None
        options.chooses_ranks = self.gpus is None and self.nproc is None
        return options

    def inherited_placement(self) -> Placement | None:
        """Return this process's place, if torchrun or srun has started it as a rank."""
        return inherited_placement(trust_variables=False)


def _memory_size(text: str) -> str:
    if not re.fullmatch(r"(?i)[0-9]+([KMGT]B?)?", text):
        raise ValueError(f"expected a size such as 200G, or 0 for all of a node's, not '{text}'")
    return text


@dataclass(frozen=True, kw_only=True)
class _SlurmOptions:
    heading: ClassVar[str] = "Slurm: For clusters that queue their jobs with Slurm."

    slurm: bool = flag(False, "queue this command as a job, instead of running it here")
    # These have the names of the fields of `slurm.JobRequest`.
    ngpus: int = flag(8, "GPUs to ask for on each machine", parse=whole_number(0), metavar="N")
    nodes: int = flag(1, "how many machines to ask for", parse=whole_number(), metavar="N")
    mem: str = flag("0", "memory on each machine, such as 200G; 0 is all of it", parse=_memory_size, metavar="SIZE")
    timeout: int = flag(
        2800, "the time limit, at which it saves and queues again", parse=whole_number(), metavar="MINUTES"
    )
    partition: str | None = flag(None, "the queue to submit to (default: the cluster's own default)", metavar="NAME")
    use_volta32: bool = flag(False, "ask for 32 GB V100 cards")
    comment: str | None = flag(None, "a note that Slurm shows with the job", metavar="TEXT")


_JOB_OPTIONS = [field.name for field in dataclasses.fields(_SlurmOptions) if field.name != "slurm"]


@dataclass(frozen=True, kw_only=True)
class OnMachines(ReadsData, OnDevices, _SlurmOptions):
    """A request that may also run on several machines, by hand or through Slurm."""

    heading: ClassVar[str] = "several machines: Run the same command on each machine."

    nnodes: int | None = flag(None, "how many machines take part", parse=whole_number(1, 4096), metavar="N")
    node_rank: int | None = flag(
        None, "this machine's number, counted from 0", "--node-rank", "--node_rank", parse=whole_number(0), metavar="I"
    )
    dist_url: str | None = flag(
        None, "where they meet: host:port of machine 0, or a file on a shared drive", metavar="ADDRESS"
    )
    interface: str | None = flag(
        None, "the network adapter (default: the one on the route to machine 0)", metavar="NAME|IP"
    )
    max_restarts: int = flag(0, "restart up to N times after a crash or a hang", parse=whole_number(0), metavar="N")

    @property
    def machines(self) -> int:
        """How many take part."""
        return self.nnodes or 1

    @property
    def leads(self) -> bool:
        """What `Launch.leads` will be, for a command that must know before it has a config."""
        return Launch(node=self.node_rank or 0, inherited=self.inherited_placement()).leads

    def launch_options(self, config: Config, most_ranks: int | None = None) -> Launch:
        self._check_machines()
        if self.slurm:  # This machine's cards say nothing about those of the job, which makes its own choice.
            return Launch()
        options = super().launch_options(config, most_ranks)
        options.max_restarts = self.max_restarts
        options.connection = dataclasses.replace(options.connection, interface=self.interface)
        if self.machines > 1:
            options.nodes = self.machines
            options.node = self.node_rank or 0
            options.address = parse_address(self.dist_url or "")
        return options

    def inherited_placement(self) -> Placement | None:
        if self.machines > 1 or self.dist_url not in (None, "env://"):
            return None
        return inherited_placement(trust_variables=self.dist_url == "env://")

    def submit(self, folder: Path, datasets: list[str], settings: Data) -> None:
        """Queue this request with Slurm."""
        self._check_machines()
        machines = _machines_to_avoid(list(self.exclude), datasets, settings)
        job = slurm.JobRequest(
            **{name: getattr(self, name) for name in _JOB_OPTIONS}, exclude=",".join(machines) or None
        )
        filters = [value for value in self.exclude if value not in machines]
        slurm.submit(self.name, to_words(dataclasses.replace(self, slurm=False, exclude=filters or ())), job, folder)

    def _check_machines(self) -> None:
        """Refuse options that ask for another job than the one that would run."""
        if self.slurm:
            if self.machines > 1 or self.node_rank:
                raise UserError(
                    "With --slurm, Slurm sets --nnodes and --node-rank. Give the number of nodes as --nodes."
                )
            if self.gpus is not None and not _gpu_numbers(self.gpus):
                raise UserError(f"--gpus {self.gpus} does not name distinct cards by their numbers, such as 0,2.")
            return
        self._check_slurm_options_unused()
        if not self.nnodes and (self.node_rank or self.dist_url not in (None, "env://")):
            option = "--node-rank" if self.node_rank else "--dist-url"
            raise UserError(f"{option} needs --nnodes, the number of machines. {_EXAMPLE}")
        if self.node_rank is not None and self.node_rank >= self.machines:
            raise UserError(f"--node-rank counts from 0, so {self.node_rank} is too high for --nnodes {self.machines}.")
        if self.machines > 1 and (self.node_rank is None or not self.dist_url):
            raise UserError(
                f"--nnodes {self.machines} needs the same --dist-url on all machines, and on each its own --node-rank. "
                f"{_EXAMPLE}"
            )

    def _check_slurm_options_unused(self) -> None:
        # A submitted job runs the user's command line, Slurm's options included, with these three in place of --slurm.
        if self.nnodes and self.node_rank is not None and self.dist_url and self.nodes in (1, self.nnodes):
            return
        if self.nodes > 1:  # Training on one machine instead would waste days.
            raise UserError(
                "--nodes describes a Slurm job, so it needs --slurm. Without Slurm, --nnodes is the number of machines."
            )
        for name in (name for name in _JOB_OPTIONS if name in self.values()):
            log.warning("--%s has no effect without --slurm.%s", name.replace("_", "-"), _WITHOUT_SLURM.get(name, ""))


def _machines_to_avoid(excluded: list[str], datasets: list[str], settings: Data) -> list[str]:
    """The original's `--exclude` names machines, and ours files. A value that matches any file means only that."""
    names = [value for value in excluded if not re.search(r"[*?/\\]", value)]
    if not names:
        return []
    sources = [source for text in filter(None, datasets) for source in sources_of(text)]
    with logs.silenced():
        listings = [list_source(source, settings)[0].files for source in sources]
        return [name for name in names if not any(matching(files, [name]).any() for files in listings)]


def _gpu_numbers(text: str) -> list[int]:
    """Return the numbers in the value of `--gpus`, or none unless it is a list of distinct numbers."""
    entries = text.replace(" ", "").split(",")
    numbers = [int(entry) for entry in entries if entry.isdecimal()]
    return numbers if len(set(numbers)) == len(entries) else []


def _choose_gpus(text: str) -> None:
    """Hide from the ranks all GPUs but those that `--gpus` names."""
    count = len(gpus.find_gpus())
    chosen = _gpu_numbers(text)
    if not chosen or max(chosen) >= count:
        raise UserError(
            f"--gpus {text} does not name distinct cards of this machine, which has {count}, counted from 0."
        )
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, chosen))
