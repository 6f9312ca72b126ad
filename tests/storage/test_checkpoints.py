"""A checkpoint's tensors can be read one at a time, by name."""

import shutil

import psutil
import pytest
import torch

from dinov2_win.storage import checkpoints
from dinov2_win.system import waiting

TENSORS = {
    "teacher.weight": torch.arange(6.0).view(2, 3),
    "teacher.bias": torch.ones(3, dtype=torch.bfloat16),
    "student.steps": torch.tensor(7),
}


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "FILE_BYTES", 1)  # Each tensor gets a file of its own.
    folder = checkpoints.write(tmp_path, step=1, state={}, tensors=TENSORS.items(), keep=2)
    return checkpoints.Checkpoint.open(folder)


def test_lazy_tensors_are_the_saved_ones(checkpoint):
    tensors = checkpoint.load_tensors()

    assert len(tensors) == 3
    assert tensors.get("student.weight") is None
    torch.testing.assert_close(dict(tensors), TENSORS, atol=0, rtol=0)


def test_only_a_lookup_reads_a_tensor(checkpoint):
    tensors = checkpoint.load_tensors()
    heartbeats = waiting.heartbeats()

    assert "teacher.bias" in tensors
    assert waiting.heartbeats() == heartbeats
    assert tensors["student.steps"] == 7
    assert waiting.heartbeats() == heartbeats + 1


@pytest.mark.windows
def test_no_file_stays_open_after_a_lookup(checkpoint):
    tensors = checkpoint.load_tensors()
    weight = tensors["teacher.weight"]

    if psutil.LINUX:  # Linux deletes a mapped file without complaint.
        mapped_files = [region.path for region in psutil.Process().memory_maps()]
        assert not any(path.startswith(str(checkpoint.folder)) for path in mapped_files)
    shutil.rmtree(checkpoint.folder)
    assert weight.equal(TENSORS["teacher.weight"])
