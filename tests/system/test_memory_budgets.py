"""How RAM and Windows' commit memory are divided between cards and loader workers."""

import pytest
import torch

from dinov2_win.system import hardware, host_memory, processes
from dinov2_win.system.hardware import GIB

CARD = torch.device("cuda")


@pytest.fixture
def desktop(monkeypatch):
    """Return a function that describes a Windows machine with 32 cores, by its free GiB."""

    def describe(ram, commit, video=24, held=0):
        monkeypatch.setattr(processes, "usable_cores", lambda: 32)
        monkeypatch.setattr(host_memory, "free_ram", lambda: int(ram * GIB))
        monkeypatch.setattr(host_memory, "commit_memory", lambda: host_memory.Commit(256 * GIB, int(commit * GIB)))
        monkeypatch.setattr(hardware, "_free_video_memory", lambda _: int(video * GIB))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: int(held * GIB))

    return describe


@pytest.mark.parametrize(("ram", "workers"), [(1, 0), (7.5, 3), (21, 8)])
def test_a_workers_commit_is_not_charged_to_ram(ram, workers, desktop):
    desktop(ram=ram, commit=150)
    assert hardware.worker_count(CARD, 2) == workers
    assert hardware.worker_memory_warning(workers, 2, CARD) is None
    assert "GiB of RAM" in hardware.worker_memory_warning(int(ram) + 1, 2, CARD)


@pytest.mark.parametrize("commit", [16, 34, 50, 70, 100])
@pytest.mark.parametrize("cards", [(24, 24), (24, 8)])
def test_commit_is_promised_once(commit, cards, desktop):
    promised = 0
    for video in cards:
        desktop(ram=64, commit=commit, video=video)
        workers = hardware.worker_count(CARD, 2)
        assert workers >= 1
        promised += hardware.free_memory(CARD, 1, 2) + workers * 2 * GIB
    assert commit / 2 < promised / GIB <= commit


def test_the_page_file_is_blamed_only_when_it_is_the_limit(desktop):
    desktop(ram=64, commit=34)
    assert "page file" in hardware.commit_advice(2 * hardware.free_memory(CARD, 1, 2))
    assert "page file" in hardware.worker_memory_warning(3, 2, CARD)

    desktop(ram=64, commit=100)
    assert hardware.free_memory(CARD, 1, 2) == 23.5 * GIB
    assert hardware.commit_advice(2 * hardware.free_memory(CARD, 1, 2)) == ""


def test_video_memory_that_is_in_use_is_not_charged_again(desktop):
    desktop(ram=64, commit=10, video=0.5, held=23.5)
    assert hardware.free_memory(CARD, 1, 1) == 23.5 * GIB
    assert hardware.worker_count(CARD, 1) == 5
