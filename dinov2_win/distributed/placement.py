"""Which part of a job this process is, from our launcher's options or another launcher's variables."""

import os
import re
import socket
import subprocess
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from dinov2_win.errors import UserError

DEFAULT_PORT = 29500

_START_OF_PATH = re.compile(r"[A-Za-z]:[/\\]|[/\\]|\.+[/\\]")  # a drive, a root, or dots
_HOST_AND_PORT = re.compile(r"(?i)(?:tcp://)?(?:\[(?P<ipv6>[0-9a-f:]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d+))?/?")


class TcpAddress(NamedTuple):
    """Where rank 0 listens for the other ranks."""

    host: str
    port: int


Address = TcpAddress | str  # or the path of a file that all ranks can reach


@dataclass
class Placement:
    """Where one process stands in a job, before the ranks have met and have been numbered.

    It is process `index` of the `count` that node `node` of `nodes` starts. A node is one launcher, usually one for
    each machine. A process that torchrun or srun started counts as a node of its own.
    """

    address: Address | None  # where the ranks meet; None is torch's own env:// rendezvous
    node: int = 0
    nodes: int = 1
    index: int = 0
    count: int = 1
    machine: str = field(default_factory=socket.gethostname)  # Ranks with the same value share memory.


@dataclass
class Connection:
    """The user's options for connecting the ranks. It holds settings only, and nothing that is open."""

    device: str = "auto"  # auto, cuda or cpu
    backend: str = "auto"  # auto, nccl, shm or gloo
    interface: str | None = None  # the name or address of a network adapter
    timeout: float = 600  # seconds to wait for another rank
    wait_seconds: float = 0  # for a drive with images that has gone away
    stream_signals: bool | None = None  # whether GPUs wait for each other without the host; None decides by system
    watched: bool = False  # whether one launcher sees every rank, and so can tell a slow one from a hung one
    may_leave_out_cards: bool = False  # whether that launcher answers `CardsLeftOut` by starting fewer ranks
    times_out_of_memory: int = 0  # how often it has started the job again for that reason


def parse_address(text: str) -> Address:
    """Read a meeting place as users give it: `host:port`, a path, or a tcp://, file:// or env:// URL."""
    if text == "env://":
        if "MASTER_ADDR" not in os.environ:
            raise UserError("env:// needs the variable MASTER_ADDR, and usually MASTER_PORT.")
        return parse_address(f"{os.environ['MASTER_ADDR']}:{os.environ.get('MASTER_PORT', DEFAULT_PORT)}")
    if text.lower().startswith("file:"):
        return _path_of_file_url(text)
    if _START_OF_PATH.match(text):
        return text
    match = _HOST_AND_PORT.fullmatch(text)
    if match:
        port = int(match["port"] or DEFAULT_PORT)
        if 0 < port < 65536:
            return TcpAddress(match["ipv6"] or match["host"], port)
    raise UserError(
        f"Cannot make sense of the address {text}. Give the first machine's host:port, such as "
        f"192.168.1.10:{DEFAULT_PORT}, or the path of a file on a shared drive."
    )


def _path_of_file_url(url: str) -> str:
    path = unquote(url[len("file:") :])
    on_a_drive = re.fullmatch(r"[/\\]*([A-Za-z]:[/\\].*)", path)
    if on_a_drive:
        return on_a_drive[1]
    # file:///tmp/x is local; file://server/share/x and file:////server/share/x are on a share.
    return path[2:] if path.startswith("///") else path


def inherited_placement(trust_variables: bool = False) -> Placement | None:
    """Return the place that torchrun or srun gave this process, or None if neither started it.

    RANK and WORLD_SIZE may be left over from another job, so without torchrun they count only with `trust_variables`.
    """
    env = os.environ
    has_variables = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys()
    under_torchrun = "TORCHELASTIC_RUN_ID" in env
    if has_variables and (under_torchrun or trust_variables):
        machine = f"{socket.gethostname()}/{env.get('GROUP_RANK', '')}"
        rank = env["RANK"].strip()
        size = env["WORLD_SIZE"].strip()
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise UserError(f"RANK counts from 0 and must be below WORLD_SIZE, but RANK={rank} and WORLD_SIZE={size}.")
        return Placement(address=None, node=int(rank), nodes=int(size), machine=machine)
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return Placement(slurm_address(), node=int(env["SLURM_PROCID"]), nodes=int(env["SLURM_STEP_NUM_TASKS"]))
    return None


def slurm_address() -> TcpAddress:
    """Return where a Slurm job's ranks meet: on its first node, at a port that follows from its number."""
    env = os.environ
    nodes = env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"]
    hosts = env.get("MASTER_ADDR") or subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True)
    default_port = 20000 + int(env["SLURM_JOB_ID"]) % 10000
    return TcpAddress(host=hosts.split()[0], port=int(env.get("MASTER_PORT", default_port)))
