"""The advice for cards that this torch build, or this driver, cannot use."""

import os

import pytest
from helpers import command

from dinov2_win.system import explanations, gpus
from dinov2_win.system.gpus import GPU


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
    advice = explanations.explain_error("CUDA error: no kernel image is available for execution on the device")
    assert "cu130" in advice
    assert "cu126" in advice
    assert "doctor" not in advice  # which prints this advice itself
