"""Starting ranks, and what the launcher does when one of them fails, hangs or is interrupted."""

import concurrent.futures
import ctypes
import faulthandler
import os
import sys
import time
from pathlib import Path

import pytest
from forking import forked_ranks
from helpers import OWN_CONSOLE, ROOT, background, on_ranks, press_ctrl_c, wait_until

from dinov2_win.distributed.placement import Connection, TcpAddress, inherited_placement, parse_address
from dinov2_win.errors import RunError
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch
from dinov2_win.system import waiting


def misbehave(dist_ctx, how):
    """Have rank 1 raise, crash or hang, while rank 0 waits for it."""
    dist_ctx.barrier()
    if dist_ctx.rank == 1:
        if how == "raise":
            raise OSError("[WinError 1455] The paging file is too small")
        if how == "crash" and os.name == "nt":
            ctypes.WinDLL("kernel32").TerminateProcess(ctypes.c_void_p(-1), ctypes.c_uint(0xC0000005))
        if how == "crash":
            faulthandler.disable()
            ctypes.string_at(0)
        time.sleep(600)
    dist_ctx.barrier()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"(?s)Rank 1: .*misbehave.*Enlarge the page file"),
        pytest.param(
            "crash", r"Rank 1 ended with exit code (-11|0xC0000005) .*access violation", marks=pytest.mark.windows
        ),
        ("hang", r"(?s)No progress for 8 s.*Rank 1 hangs.*misbehave"),
    ],
)
def test_one_ranks_failure_stops_all_and_is_named(how, message):
    with pytest.raises(RunError, match=message):
        on_ranks(misbehave, 2, how, timeout=8 if how == "hang" else 120, spawn=how == "crash")


def add_up(dist_ctx, number):
    return sum(dist_ctx.all_gather_object(number))


def test_two_jobs_run_at_once_whatever_the_environment_says(monkeypatch):
    stale_variables = {
        "RANK": "3",
        "WORLD_SIZE": "8",
        "MASTER_ADDR": "stale",
        "MASTER_PORT": "1",
        "GLOO_SOCKET_IFNAME": "127.0.0.1",
    }
    for name, value in stale_variables.items():
        monkeypatch.setenv(name, value)
    assert inherited_placement() is None
    options = Launch(ranks=2, connection=Connection(device="cpu", timeout=120))
    with forked_ranks(), concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda number: launch(add_up, number, options=options), (1, 10))) == [[2, 2], [20, 20]]


def ignore_requests(dist_ctx):
    Path("started").touch()
    waiting.stop_requested.wait()
    Path("asked").touch()
    time.sleep(600)


@pytest.mark.windows
def test_a_second_interrupt_exits_at_once():
    program = (
        f"import sys; sys.path += {[str(ROOT / 'tests'), str(Path(__file__).parent)]}\n"
        "from dinov2_win.commands.base import run_guarded\n"
        "from dinov2_win.launch.launcher import Launch, launch\n"
        "from test_launcher import ignore_requests\n"
        "end = run_guarded(lambda: launch(ignore_requests, options=Launch(), saves_on_interrupt=True))\n"
        "sys.exit(end.exit_code)"
    )
    with background([sys.executable, "-c", program], "output", **OWN_CONSOLE) as process:
        for sign in ("started", "asked"):
            wait_until(Path(sign).exists)
            press_ctrl_c(process)
        assert process.wait(30) == 130


@pytest.mark.windows
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tcp://10.0.0.1:123", TcpAddress("10.0.0.1", 123)),
        ("desk-1:123", TcpAddress("desk-1", 123)),
        ("env://", TcpAddress("first", 77)),
        ("file:///E:/x", "E:/x"),
        ("file://D:/x", "D:/x"),
        (r"D:\x", r"D:\x"),
        (r"\\server\share\x", r"\\server\share\x"),
        ("file://server/share/a%20b", "//server/share/a b"),
        ("file:///tmp/x", "/tmp/x"),
    ],
)
def test_addresses_as_people_type_them(text, expected, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "first")
    monkeypatch.setenv("MASTER_PORT", "77")
    assert parse_address(text) == expected
