"""The calls that only Windows has: the console's modes, sleep, commit memory and the raw command line."""

import ctypes
import os
import subprocess
import sys

import pytest
from helpers import OWN_CONSOLE, run

from dinov2_win.system import host_memory, processes

pytestmark = [pytest.mark.windows, pytest.mark.skipif(os.name != "nt", reason="Windows' own calls")]


def test_quick_edit_and_mouse_input_are_off_together_and_come_back():
    program = """
import ctypes, msvcrt
from dinov2_win.system import console

kernel = ctypes.WinDLL("kernel32")
keyboard = open("CONIN$", "r+b", 0)
mode = ctypes.c_uint()
handle = ctypes.c_void_p(msvcrt.get_osfhandle(keyboard.fileno()))
kernel.SetStdHandle(-10, handle)
kernel.SetConsoleMode(handle, 0xD7)
with console.without_quick_edit():
    kernel.GetConsoleMode(handle, ctypes.byref(mode))
    print(hex(mode.value))
kernel.GetConsoleMode(handle, ctypes.byref(mode))
print(hex(mode.value))
"""
    assert run([sys.executable, "-c", program], **OWN_CONSOLE).split() == ["0x87", "0xd7"]


def test_windows_stays_awake():
    state = ctypes.WinDLL("kernel32").SetThreadExecutionState
    with processes.keep_awake():
        assert state(ctypes.c_uint(0x80000001)) & 1


def test_windows_reports_its_commit_limit():
    assert host_memory.commit_memory().limit > 0


def test_a_trailing_backslash_is_no_escape(tmp_path):

    script = tmp_path / "show.py"
    script.write_text("from dinov2_win.system import console; print(console.command_line())")
    line = rf'"{sys.executable}" "{script}" --data "D:\my data\" --steps 3'
    output = subprocess.check_output(line, stdin=subprocess.DEVNULL, text=True)
    assert output.strip() == str(["--data", "D:\\my data\\", "--steps", "3"])
