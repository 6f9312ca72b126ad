"""The options that say where a command runs: which cards, how many ranks, which machines, or Slurm."""

import argparse
import logging
import os
import re
from pathlib import Path

from dinov2_win.cli.parsing import Parser, positive, whole
from dinov2_win.config import Config
from dinov2_win.errors import UserError
from dinov2_win.runtime import cards, slurm
from dinov2_win.runtime.launcher import Launch
from dinov2_win.runtime.placement import Connection, inherited_placement, parse_address

log = logging.getLogger(__name__)


def add_device_options(parser: Parser) -> None:
    group = parser.add_argument_group("devices")
    group.add_argument("--nproc", type=positive, metavar="N", help="ranks on this machine (default: one for each GPU)")
    group.add_argument("--gpus", metavar="0,2", help="the cards to use, numbered as by nvidia-smi")
    group.add_argument("--device", choices=("auto", "cuda", "cpu"), default="auto")
    parser.set_defaults(nnodes=1, node_rank=None, dist_url=None, interface=None, max_restarts=0)


def add_cluster_options(parser: Parser) -> None:
    add = parser.add_argument_group("several machines").add_argument
    add("--nnodes", type=positive, default=1, metavar="N", help="the number of machines")
    add("--node-rank", "--node_rank", type=whole, metavar="I", help="this machine's number, from 0")
    add("--dist-url", metavar="ADDRESS", help="host:port of machine 0, or a file on a shared drive")
    add("--interface", metavar="NAME|IP", help="the network adapter (default: the one on the route to machine 0)")
    add("--max-restarts", type=whole, default=0, metavar="N", help="start again this often after a crash or a hang")
    add = parser.add_argument_group("Slurm").add_argument
    add("--slurm", action="store_true", help="submit this command as a job, and return")
    add("--ngpus", type=whole, default=8, metavar="N", help="GPUs on each node (default: 8)")
    add("--nodes", type=positive, default=1, metavar="N")
    add("--timeout", type=positive, default=2800, metavar="MINUTES", help="after which the job saves and requeues")
    add("--partition")
    add("--use-volta32", action="store_true", help="ask for 32 GB V100 cards")
    add("--comment")
    add("--exclude", metavar="NODES")


def launch_options(args: argparse.Namespace, config: Config, most_ranks: int | None = None) -> Launch:
    """`most_ranks` limits the default number of ranks, not one that the user asked for."""
    if args.gpus is not None:
        _choose_cards(args.gpus)
    parallel = config.parallel
    connection = Connection(args.device, parallel.backend, args.interface, parallel.timeout, parallel.stream_signals)
    available = 1 if args.device == "cpu" else max(1, cards.visible_cards())
    ranks = args.nproc or min(available, most_ranks or available)
    if args.nproc is None and ranks < available:
        log.info("Using %d of the %d cards: a step has no work for more.", ranks, available)
    if args.nnodes == 1 and not args.node_rank:
        inherited = None if args.dist_url not in (None, "env://") else inherited_placement(args.dist_url == "env://")
        return Launch(ranks, max_restarts=args.max_restarts, connection=connection, inherited=inherited)
    if args.node_rank is None or args.node_rank >= args.nnodes or not args.dist_url:
        raise UserError(
            f"Several machines need --nnodes, the same --dist-url on all, and on each its own --node-rank below "
            f"{args.nnodes}. For example: --nnodes 2 --node-rank 0 --dist-url 192.168.1.10:29500"
        )
    return Launch(ranks, args.nnodes, args.node_rank, parse_address(args.dist_url), args.max_restarts, connection)


def submit(name: str, argv: list[str], args: argparse.Namespace, folder: Path) -> None:
    request = slurm.Request(
        args.ngpus, args.nodes, args.timeout, args.partition, args.use_volta32, args.comment, args.exclude
    )
    slurm.submit(name, [argument for argument in argv if argument != "--slurm"], request, folder)


def _choose_cards(text: str) -> None:
    count, chosen = len(cards.find_cards()), text.replace(" ", "").split(",")
    if not all(re.fullmatch(r"\d+", entry) and int(entry) < count for entry in chosen) or len(set(chosen)) < len(
        chosen
    ):
        raise UserError(
            f"--gpus {text} does not name distinct cards of this machine, which has {count}, counted from 0."
        )
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
