import concurrent.futures
import ctypes
import faulthandler
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import OWN_CONSOLE, ROOT, background, command, on_ranks, press_ctrl_c, run, wait_until

from dinov2_win.distributed.placement import TcpAddress, inherited_placement, parse_address
from dinov2_win.errors import RunError
from dinov2_win.system import gpus, os_support, waiting
from dinov2_win.system.gpus import GPU


def misbehave(dist_ctx, how):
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
        ("hang", r"(?s)No progress for 12 s.*Rank 1 hangs.*misbehave"),
    ],
)
def test_one_ranks_failure_stops_all_and_is_named(how, message):
    with pytest.raises(RunError, match=message):
        on_ranks(misbehave, 2, how, timeout=12 if how == "hang" else 120)


def add_up(dist_ctx, number):
    return sum(dist_ctx.all_gather_object(number))


def test_two_jobs_run_at_once_whatever_the_environment_says(monkeypatch):
    for name, value in {
        "RANK": "3",
        "WORLD_SIZE": "8",
        "MASTER_ADDR": "stale",
        "MASTER_PORT": "1",
        "GLOO_SOCKET_IFNAME": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    assert inherited_placement() is None
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda number: on_ranks(add_up, 2, number), (1, 10))) == [[2, 2], [20, 20]]


def ignore_requests(dist_ctx):
    Path("started").touch()
    waiting.stop_requested.wait()
    Path("asked").touch()
    time.sleep(600)


@pytest.mark.windows
def test_a_second_interrupt_exits_at_once():
    program = (
        f"import sys; sys.path += {[str(ROOT / 'tests'), str(Path(__file__).parent)]}\n"
        "from dinov2_win.cli.parsing import command\n"
        "from dinov2_win.launch.launcher import Launch, launch\n"
        "from test_launcher import ignore_requests\n"
        "main = command(lambda _: launch(ignore_requests, options=Launch(), saves_on_interrupt=True))\n"
        "sys.exit(main())"
    )
    with background([sys.executable, "-c", program], "output", **OWN_CONSOLE) as process:
        for sign in ("started", "asked"):
            wait_until(Path(sign).exists)
            press_ctrl_c(process)
        assert process.wait(30) == 130


def test_time_asleep_does_not_count_against_a_deadline(monkeypatch):
    deadline = waiting.Deadline(10)
    woken = time.perf_counter() + 8 * 3600
    monkeypatch.setattr(time, "perf_counter", lambda: woken)
    assert not deadline.passed()
    assert deadline.waited >= 1  # so it did read that clock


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


@pytest.mark.parametrize(
    ("driver", "capabilities", "expected"),
    [
        ("581.1", [8.9], "cu130"),
        ("581.1", [8.9, 6.1], "cu126"),
        ("560.9", [8.6], "cu126"),
        ("572.1", [12.0], "too old"),
        ("581.1", [12.0, 6.1], "both"),
    ],
)
def test_the_torch_build_suits_driver_and_cards(driver, capabilities, expected):
    assert expected in gpus.torch_advice([GPU("card", 8192, driver, capability) for capability in capabilities])


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for the driver's program is a shell script")
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("echo Driver/library version mismatch; exit 18", "version mismatch"),
        ("echo RTX 4090, [N/A], 581.1, 8.9", "cu130"),
    ],
)
def test_a_card_that_cannot_be_used_is_no_silent_reason_for_the_cpu(answer, message, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    hidden = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "99"}
    assert message in command("train", "--config", "demo", status=2, env=os.environ | hidden)


def test_the_advice_for_a_missing_kernel_names_the_builds():
    advice = os_support.explain_error("CUDA error: no kernel image is available for execution on the device")
    assert "cu130" in advice and "cu126" in advice
    assert "doctor" not in advice  # which prints this advice itself


@pytest.mark.windows
@pytest.mark.skipif(os.name != "nt", reason="Windows' own calls")
def test_quick_edit_and_mouse_input_are_off_together_and_come_back():
    program = """
import ctypes, msvcrt
from dinov2_win.system import os_support

kernel, keyboard, mode = ctypes.WinDLL("kernel32"), open("CONIN$", "r+b", 0), ctypes.c_uint()
handle = ctypes.c_void_p(msvcrt.get_osfhandle(keyboard.fileno()))
kernel.SetStdHandle(-10, handle)
kernel.SetConsoleMode(handle, 0xD7)
with system.undisturbed():
    kernel.GetConsoleMode(handle, ctypes.byref(mode))
    print(hex(mode.value))
kernel.GetConsoleMode(handle, ctypes.byref(mode))
print(hex(mode.value))
"""
    assert run([sys.executable, "-c", program], **OWN_CONSOLE).split() == ["0x87", "0xd7"]


@pytest.mark.windows
@pytest.mark.skipif(os.name != "nt", reason="Windows' own calls")
def test_windows_stays_awake_and_a_trailing_backslash_is_no_escape(tmp_path):
    state = ctypes.WinDLL("kernel32").SetThreadExecutionState
    with os_support.keep_awake():
        assert state(ctypes.c_uint(0x80000001)) & 1
    assert os_support.commit_memory()[0] > 0
    (script := tmp_path / "show.py").write_text("from dinov2_win.runtime import system; print(system.command_line())")
    line = rf'"{sys.executable}" "{script}" --data "D:\my data\" --steps 3'
    assert subprocess.check_output(line, stdin=subprocess.DEVNULL, text=True).strip() == str(
        ["--data", "D:\\my data\\", "--steps", "3"]
    )
