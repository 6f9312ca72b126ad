"""Shared memory, and the clock by which its users wait."""

import os
import time

import pytest

from dinov2_win.system.segment import Segment
from dinov2_win.system.waiting import Deadline

pytestmark = pytest.mark.windows


def test_memory_is_shared_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's build
    created = Segment(4096)
    created.bytes[7] = 42
    assert Segment(4096, created.address).bytes[:8].tolist() == [0] * 7 + [42]


def test_a_deadline_is_finer_than_the_coarse_clock_of_windows(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)  # between two of its ticks
    deadline = Deadline(2e-4)
    time.sleep(2e-3)
    assert deadline.passed()


def test_time_asleep_does_not_count_against_a_deadline(monkeypatch):
    deadline = Deadline(10)
    woken = time.perf_counter() + 8 * 3600
    monkeypatch.setattr(time, "perf_counter", lambda: woken)
    assert not deadline.passed()
    assert deadline.waited >= 1  # so it did read that clock
