"""The options that say where a command runs: which cards, how many ranks, which machines, or Slurm."""

import argparse
import logging
import os
import re
from pathlib import Path
from typing import Any

from dinov2_win.cli.parsing import Parser, positive, up_to, whole
from dinov2_win.config import Config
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

# The options that only shape a Slurm job, by their names in `slurm.JobRequest`, with their defaults.
_SLURM_DEFAULTS: dict[str, Any] = {
    "nodes": 1,
    "ngpus": 8,
    "mem": "0",
    "timeout": 2800,
    "partition": None,
    "use_volta32": False,
    "comment": None,
}
_EXAMPLE = "For example: --nnodes 2 --node-rank 0 --dist-url 192.168.1.10:29500"


class _StoreNnodes(argparse.Action):
    """Stores `--nnodes` and notes that it was given, to tell `--nnodes 1` from a forgotten `--nnodes`."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        namespace.nnodes = value
        namespace.nnodes_given = True


def add_device_options(parser: Parser) -> None:
    """Add the flags that choose this machine's devices."""
    add = parser.add_argument_group("devices").add_argument
    add(
        "--nproc",
        type=up_to(256),
        metavar="N",
        help="how many processes share the work (default: one for each GPU that helps)",
    )
    add("--gpus", metavar="0,2", help="which GPUs to use, numbered as by nvidia-smi (default: all)")
    add(
        "--device",
        choices=("auto", "cuda", "cpu"),
        default="auto",
        help="cuda is an NVIDIA GPU, cpu the processor (default: auto, a GPU if there is one)",
    )
    # A command without the cluster options runs on one machine.
    parser.set_defaults(nnodes=1, node_rank=None, dist_url=None, interface=None, max_restarts=0)
    parser.set_defaults(nnodes_given=False, slurm=False)


def add_cluster_options(parser: Parser) -> None:
    """Add the flags for running on several machines, by hand or through Slurm."""
    add = parser.add_argument_group("several machines", "Run the same command on each machine.").add_argument
    add("--nnodes", action=_StoreNnodes, type=up_to(4096), default=1, metavar="N", help="how many machines take part")
    add("--node-rank", "--node_rank", type=whole, metavar="I", help="this machine's number, counted from 0")
    add("--dist-url", metavar="ADDRESS", help="where they meet: host:port of machine 0, or a file on a shared drive")
    add("--interface", metavar="NAME|IP", help="the network adapter (default: the one on the route to machine 0)")
    add("--max-restarts", type=whole, default=0, metavar="N", help="restart up to N times after a crash or a hang")

    add = parser.add_argument_group("Slurm", "For clusters that queue their jobs with Slurm.").add_argument
    add("--slurm", action="store_true", help="queue this command as a job, instead of running it here")
    add("--ngpus", type=whole, metavar="N", help="GPUs to ask for on each machine (default: 8)")
    add("--nodes", type=positive, metavar="N", help="how many machines to ask for (default: 1)")
    add("--mem", type=_memory_size, metavar="SIZE", help="memory on each machine, such as 200G (default: all of it)")
    add(
        "--timeout",
        type=positive,
        metavar="MINUTES",
        help="the job's time limit, at which it saves and queues again (default: 2800)",
    )
    add("--partition", metavar="NAME", help="the queue to submit to (default: the cluster's own default)")
    add("--use-volta32", action="store_true", help="ask for 32 GB V100 cards")
    add("--comment", metavar="TEXT", help="a note that Slurm shows with the job")
    parser.set_defaults(**_SLURM_DEFAULTS)


def launch_options(args: argparse.Namespace, config: Config, most_ranks: int | None = None) -> Launch:
    """Check the parsed flags, and turn them into the options of `launch`.

    `most_ranks` limits the default number of ranks, but not a number that the user asked for.
    """
    _check_cluster_options(args)
    if args.slurm:  # This machine's cards say nothing about those of the job, which makes its own choice.
        return Launch()
    if args.gpus is not None:
        _choose_gpus(args.gpus)
    connection = Connection(
        device=args.device,
        backend=config.parallel.backend,
        interface=args.interface,
        timeout=config.parallel.timeout,
        stream_signals=config.parallel.stream_signals,
    )

    available = 1 if args.device == "cpu" else max(1, gpus.visible_gpu_count())
    ranks = args.nproc or min(available, most_ranks or available)
    if args.nproc is None and ranks < available:
        log.info("Using %d of the %d cards: a step has no work for more.", ranks, available)

    options = Launch(ranks, max_restarts=args.max_restarts, connection=connection)
    options.chooses_cards = args.gpus is None
    options.chooses_ranks = args.gpus is None and args.nproc is None
    if args.nnodes > 1:
        options.nodes = args.nnodes
        options.node = args.node_rank
        options.address = parse_address(args.dist_url)
    options.inherited = _inherited_placement(args)
    return options


def leads(args: argparse.Namespace) -> bool:
    """Return what `Launch.leads` will, for a command that must know before it has a config."""
    return Launch(node=args.node_rank or 0, inherited=_inherited_placement(args)).leads


def submit(
    name: str, argv: list[str], args: argparse.Namespace, folder: Path, datasets: list[str], settings: Data
) -> None:
    """Queue the command `name` with Slurm. The job gets the same arguments, except for `--slurm`."""
    _check_cluster_options(args)
    machines = _machines_to_avoid(args.exclude or [], datasets, settings)
    request = slurm.JobRequest(
        **{option: getattr(args, option) for option in _SLURM_DEFAULTS}, exclude=",".join(machines) or None
    )
    job_arguments: list[str] = []
    for argument in argv:
        if argument in machines and job_arguments[-1:] == ["--exclude"]:
            job_arguments.pop()
        elif argument != "--slurm" and argument not in [f"--exclude={value}" for value in machines]:
            job_arguments.append(argument)
    slurm.submit(name, job_arguments, request, folder)


def _machines_to_avoid(excluded: list[str], datasets: list[str], settings: Data) -> list[str]:
    """The original's `--exclude` names machines, and ours files. A value that matches any file means only that."""
    names = [value for value in excluded if not re.search(r"[*?/\\]", value)]
    if not names:
        return []
    sources = [source for text in filter(None, datasets) for source in sources_of(text)]
    with logs.silenced():
        listings = [list_source(source, settings)[0].files for source in sources]
        return [name for name in names if not any(matching(files, [name]).any() for files in listings)]


def _inherited_placement(args: argparse.Namespace) -> Placement | None:
    if args.nnodes > 1 or args.dist_url not in (None, "env://"):
        return None
    return inherited_placement(trust_variables=args.dist_url == "env://")


def _check_cluster_options(args: argparse.Namespace) -> None:
    """Refuse options that ask for another job than the one that would run."""
    if args.slurm:
        if args.nnodes > 1 or args.node_rank:
            raise UserError("With --slurm, Slurm sets --nnodes and --node-rank. Give the number of nodes as --nodes.")
        if args.gpus is not None and not _gpu_numbers(args.gpus):
            raise UserError(f"--gpus {args.gpus} does not name distinct cards by their numbers, such as 0,2.")
        return
    _check_slurm_options_unused(args)
    if not args.nnodes_given and (args.node_rank or args.dist_url not in (None, "env://")):
        option = "--node-rank" if args.node_rank else "--dist-url"
        raise UserError(f"{option} needs --nnodes, the number of machines. {_EXAMPLE}")
    if args.node_rank is not None and args.node_rank >= args.nnodes:
        raise UserError(f"--node-rank counts from 0, so {args.node_rank} is too high for --nnodes {args.nnodes}.")
    if args.nnodes > 1 and (args.node_rank is None or not args.dist_url):
        raise UserError(
            f"--nnodes {args.nnodes} needs the same --dist-url on all machines, and on each its own --node-rank. "
            f"{_EXAMPLE}"
        )


def _check_slurm_options_unused(args: argparse.Namespace) -> None:
    # A submitted job runs the user's command line, Slurm's options included, with these three in place of --slurm.
    placed = args.nnodes_given and args.node_rank is not None and args.dist_url
    if placed and args.nodes in (1, args.nnodes):
        return
    if getattr(args, "nodes", 1) > 1:  # Training on one machine instead would waste days.
        raise UserError(
            "--nodes describes a Slurm job, so it needs --slurm. Without Slurm, --nnodes is the number of machines."
        )
    instead = {
        "ngpus": " Without Slurm, --nproc and --gpus choose the cards.",
        "timeout": " Without Slurm, --stop-at pauses a run, and parallel.timeout limits waiting.",
    }
    for option, default in _SLURM_DEFAULTS.items():
        if getattr(args, option, default) != default:
            log.warning("--%s has no effect without --slurm.%s", option.replace("_", "-"), instead.get(option, ""))


def _memory_size(text: str) -> str:
    if not re.fullmatch(r"(?i)[0-9]+([KMGT]B?)?", text):
        raise argparse.ArgumentTypeError(f"expected a size such as 200G, or 0 for all of a node's, not '{text}'")
    return text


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
