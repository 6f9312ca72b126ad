"""`doctor` on cards that it must find fault with."""

import pytest
from helpers import ROOT, command_line, run

SIMULATOR = ROOT / "tests" / "cardsim" / "cardsim"


@pytest.mark.simulator
def test_doctor_names_the_build_for_a_card_that_torch_lacks():
    """The simulator's torch is a CUDA 13 build, which has no kernels for a GTX 1080."""
    output = run([SIMULATOR, "--cards", "3060,1080:8:6.1:9:290", *command_line("doctor")], status=1)
    assert "ok       Card 0 (Simulated 3060) runs a kernel" in output
    assert "PROBLEM  This torch build has no kernels for card 1" in output
    assert "-m pip install --force-reinstall" in output
    assert "--index-url https://download.pytorch.org/whl/cu126" in output
    assert "Two ranks" not in output
