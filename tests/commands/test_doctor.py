"""`doctor` finds what is wrong with a machine, and names the fix."""

from pathlib import Path

import pytest
from helpers import ROOT, command_here, command_line, command_on_ranks, run

from dinov2_win.diagnostics import checks
from dinov2_win.system import gpus
from dinov2_win.system.versions import torch_requirement

SIMULATOR = ROOT / "tests" / "cardsim" / "cardsim"
REINSTALL = f'--force-reinstall "{torch_requirement()}" torchvision --index-url https://download.pytorch.org/whl/cu130'


def test_doctor_runs_real_checks_and_names_fixes(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "127.0.0.1")
    output = command_on_ranks("doctor", "--device", "cpu", status=1)
    assert "only a launcher should do: RANK" in output
    assert "IP address 127.0.0.1" in output
    assert "ok       Two ranks add up" in output
    assert "ok       Two ranks take a training step" in output


@pytest.mark.parametrize(
    ("source", "fix"),
    [
        ("raise OSError('[WinError 126] The specified module could not be found')", "Visual C++"),
        ("raise OSError('[WinError 4551] An Application Control policy has blocked this file')", "Smart App Control"),
        ("raise ImportError('half installed')", REINSTALL),
        ("__version__ = '2.10.0+cpu'\nclass cuda: device_count = int", "2.11 or newer"),
        ("__version__ = '2.10.0+cpu'\nclass cuda: device_count = int", REINSTALL),
        ("__version__ = '2.14.1+cpu'\nclass cuda: device_count = int", "cu130"),
    ],
    ids=["no runtime", "blocked", "broken", "old", "old, command", "CPU-only"],
)
def test_doctor_explains_an_unusable_torch(source, fix, monkeypatch):
    Path("torch.py").write_text(source)  # the child process finds this first
    monkeypatch.setattr(gpus, "find_gpus", lambda: (gpus.GPU("RTX 4090", 24564, "581.1", 8.9),))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    findings = list(checks.run_checks("auto"))
    assert fix in findings[-1].fix


def test_unpinned_memory_is_a_problem_that_does_not_end_the_checks(monkeypatch):
    """Only a card's driver can refuse to pin memory, so the ranks' answer is given here."""
    backend = "shm, unpinned and slower: its memory cannot be page-locked (out of memory)"
    monkeypatch.setattr(checks, "launch", lambda *_, **__: [backend] * 2)
    monkeypatch.setattr(checks, "_check_training", lambda _: checks.Finding("Training was checked."))

    output = command_here("doctor", "--device", "cpu", status=1)
    assert f"PROBLEM  Two ranks add up a tensor, over {backend}.\n         Fix: " in output
    assert "ok       Training was checked." in output


def test_a_card_that_no_build_serves_with_the_others_is_no_problem(monkeypatch):
    Path("torch.py").write_text("raise RuntimeError('CUDA error: no kernel image is available')")
    cards = (gpus.GPU("RTX 5090", 32607, "581.1", 12.0), gpus.GPU("GT 1030", 2048, "581.1", 6.1))
    monkeypatch.setattr(gpus, "find_gpus", lambda: cards)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    assert "cu130" in checks._check_kernel(0).fix
    small_card = checks._check_kernel(1)
    assert "GT 1030) is left out" in small_card.text
    assert not small_card.fix


@pytest.mark.parametrize(("cosine", "is_problem"), [(0.9999, False), (0.9, True), (float("nan"), True)])
def test_gradients_that_are_not_the_cpus_are_a_problem(cosine, is_problem):
    assert bool(checks.judge_gradients("fp16", cosine).fix) == is_problem


@pytest.mark.simulator
def test_doctor_names_the_build_for_a_card_that_torch_lacks():
    """The simulator's torch is a CUDA 13 build, which has no kernels for a GTX 1080."""
    output = run([SIMULATOR, "--cards", "3060,1080:8:6.1:9:290", *command_line("doctor")], status=1)
    assert "ok       Card 0 (Simulated 3060) runs a kernel" in output
    assert "PROBLEM  This torch build has no kernels for card 1" in output
    assert "-m pip install --force-reinstall" in output
    assert "--index-url https://download.pytorch.org/whl/cu126" in output
    assert "Two ranks" not in output
