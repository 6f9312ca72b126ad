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


class TcpAddress(NamedTuple):
    host: str
    port: int


Address = TcpAddress | str  # or the path of a file that all ranks can reach


@dataclass
class Placement:
    """Rank `index` of the `count` that node `node` of `nodes` starts."""

    address: Address | None  # None: torch's own env:// rendezvous
    node: int = 0
    nodes: int = 1
    index: int = 0
    count: int = 1
    machine: str = field(default_factory=socket.gethostname)  # ranks with the same one share memory


@dataclass
class Connection:
    """How ranks connect and what they compute on."""

    device: str = "auto"
    backend: str = "auto"
    interface: str | None = None
    timeout: float = 600
    stream_signals: bool | None = None
    watched: bool = False  # one launcher sees every rank, and so can tell a slow one from a hung one


def parse_address(text: str) -> Address:
    if text == "env://":
        if "MASTER_ADDR" not in os.environ:
            raise UserError("env:// needs the variable MASTER_ADDR, and usually MASTER_PORT.")
        return parse_address(f"{os.environ['MASTER_ADDR']}:{os.environ.get('MASTER_PORT', DEFAULT_PORT)}")
    if text.lower().startswith("file:"):
        path = unquote(text[5:])
        if drive := re.fullmatch(r"[/\\]*([A-Za-z]:[/\\].*)", path):
            return drive[1]
        # file:///tmp/x is local; file://server/share/x and file:////server/share/x are on a share.
        return path[2:] if path.startswith("///") else path
    if re.match(r"[A-Za-z]:[/\\]|[/\\]|\.+[/\\]", text):
        return text
    match = re.fullmatch(r"(?i)(?:tcp://)?(?:\[([0-9a-f:]+)\]|([\w.-]+))(?::(\d+))?/?", text)
    if not match or not 0 < int(match[3] or DEFAULT_PORT) < 65536:
        raise UserError(
            f"Cannot make sense of the address {text}. Give the first machine's host:port, such as "
            f"192.168.1.10:{DEFAULT_PORT}, or the path of a file on a shared drive."
        )
    return TcpAddress(match[1] or match[2], int(match[3] or DEFAULT_PORT))


def inherited_placement(trust_variables: bool = False) -> Placement | None:
    """The place that torchrun or srun gave this process. RANK and WORLD_SIZE alone may be stale, so need trust."""
    env = os.environ
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys() and (
        trust_variables or "TORCHELASTIC_RUN_ID" in env
    ):
        machine = f"{socket.gethostname()}/{env.get('GROUP_RANK', '')}"
        rank, size = env["RANK"].strip(), env["WORLD_SIZE"].strip()
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise UserError(f"RANK counts from 0 and must be below WORLD_SIZE, but RANK={rank} and WORLD_SIZE={size}.")
        return Placement(None, int(rank), int(size), machine=machine)
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return Placement(slurm_address(), int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]))
    return None


def slurm_address() -> TcpAddress:
    env = os.environ
    nodes = env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"]
    host = env.get("MASTER_ADDR") or subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True)
    return TcpAddress(host.split()[0], int(env.get("MASTER_PORT", 20000 + int(env["SLURM_JOB_ID"]) % 10000)))
