"""The advice for cards that this torch build, or this driver, cannot use."""

import os
from pathlib import Path

import pytest
import torch
from helpers import TINY, command

from dinov2_win.diagnostics import checks
from dinov2_win.errors import UserError
from dinov2_win.system import explanations, gpus, hardware
from dinov2_win.system.gpus import GPU


@pytest.mark.parametrize(
    ("driver", "capabilities", "expected"),
    [
        ("581.1", [8.9], "cu130"),
        ("581.1", [8.9, 6.1], "cu126"),
        ("560.9", [8.6], "cu126"),
        ("572.1", [12.0], "too old"),
        ("581.1", [12.0, 6.1], "cu130"),
        ("581.1", [6.1, 12.0], "leaves out the card 6.1:"),
        ("572.1", [12.0, 6.1], "too old"),
        ("581.1", [], "whl/cpu"),
    ],
)
def test_the_torch_build_suits_driver_and_cards(driver, capabilities, expected):
    cards = [GPU(f"card {capability}", 8192, driver, capability) for capability in capabilities]
    assert expected in gpus.torch_advice(cards)


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for the driver's program is a shell script")
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("echo Driver/library version mismatch; exit 18", "version mismatch"),
        ("case $1 in *uuid) echo GPU-absent;; *) echo RTX 4090, [N/A], 581.1, 8.9;; esac", "cu130"),
    ],
)
def test_a_card_that_cannot_be_used_is_no_silent_reason_for_the_cpu(answer, message, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    hidden = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "GPU-absent"}
    assert message in command("train", "--config", "demo", status=2, env=os.environ | hidden)


def test_the_advice_for_a_missing_kernel_names_the_builds():
    advice = explanations.explain_error("CUDA error: no kernel image is available for execution on the device")
    assert "cu130" in advice
    assert "cu126" in advice
    assert "doctor" not in advice  # which prints this advice itself


@pytest.fixture
def two_cards(monkeypatch):
    """The driver reports two cards, of which torch sees none."""
    monkeypatch.setattr(gpus, "_inventory", lambda: ("RTX 4090, 24564, 581.1, 8.9\nRTX 3060, 12288, 581.1, 8.6\n", ""))
    monkeypatch.setattr(gpus, "_ask_driver", lambda _: ("GPU-ab12-0000\nGPU-ab34-0000\n", ""))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("setting", "indices", "is_mistaken"),
    [
        ("1, 0", [1, 0], False),
        ("GPU-ab34-0000,GPU-ab1", [1, 0], False),
        ("", [], False),
        ("1,-1,0", [1], False),
        ("0,1,2,3", [0, 1], False),
        ("2", [], True),
        ("1,2,0", [1], True),
        ("0,0", [], True),
        ("GPU-ab", [], True),
        ('"0"', [], True),
    ],
)
def test_the_visible_cards_are_those_that_cuda_takes(setting, indices, is_mistaken, two_cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert list(gpus.visible_gpus().items()) == [(index, gpus.find_gpus()[index]) for index in indices]
    assert bool(gpus.visibility_trouble()) == is_mistaken


def test_a_variable_that_hides_the_cards_is_named(two_cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES=2") as refusal:
        hardware.choose_device("auto", 0)
    assert "pip" not in str(refusal.value)
    assert any("CUDA_VISIBLE_DEVICES=2" in finding.fix for finding in checks.run_checks("auto"))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert hardware.choose_device("auto", 0).type == "cpu"
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        hardware.choose_device("cuda", 0)


@pytest.mark.parametrize(
    "error", ["unsupported gloo device", "no kernel image is available", "ModuleNotFoundError: No module named 'torch'"]
)
def test_all_advice_to_install_torch_names_the_index(error, two_cards):
    assert explanations.explain_error(error).endswith("--index-url https://download.pytorch.org/whl/cu130")


def test_installing_torch_again_keeps_its_triton(two_cards, monkeypatch, tmp_path):
    Path("triton_windows-3.8.0.post29.dist-info").mkdir()
    Path("triton_windows-3.8.0.post29.dist-info/METADATA").write_text("Name: triton-windows\nVersion: 3.8.0.post29\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert '"torch==2.14.*"' in gpus.torch_advice()


@pytest.mark.parametrize(
    ("error", "advice", "reinstall"),
    [("OSError('[WinError 4551] Blockiert')", "Smart App Control", False), ("ImportError('half')", "damaged", True)],
)
def test_a_failed_import_of_torch_is_explained(error, advice, reinstall, tmp_path, finished_run):
    """`train` imports torch in a rank, and `export` in the command's own process."""
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text(f"raise {error}")  # The commands find this first.
    export = ("export", "--weights", finished_run, "--format", "hub", "--output-dir", "exported")
    for words in (("train", "--config", TINY), export):
        output = command(*words, status=1)
        assert advice in output
        assert ("--index-url" in output) == reinstall


@pytest.mark.parametrize(
    ("error", "advice", "is_fault"),
    [
        ("torch.AcceleratorError: CUDA error: unspecified launch failure", "overclocking", True),
        ("RuntimeError: CUDA error: the launch timed out and was terminated", "two seconds", True),
        ("torch.AcceleratorError: CUDA error: out of memory", "page file", True),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "activation_checkpointing", False),
        ("CUDA error: no kernel image is available for execution on the device", "lacks your card", False),
    ],
)
def test_a_cards_passing_faults_are_told_from_lasting_ones(error, advice, is_fault):
    explanation = explanations.explain_error(error)
    assert advice in explanation
    assert explanations.is_card_fault(f"{error}\n{explanation}") == is_fault
