"""Slurm jobs that wait in the queue while the project is upgraded."""

import pickle

from dinov2_win.launch import slurm

# Pickled by the first release, where the class was `dinov2_win.runtime.slurm._Task`.
FIRST_RELEASE_TASK = (
    b"\x80\x05\x95p\x00\x00\x00\x00\x00\x00\x00\x8c\x18dinov2_win.runtime.slurm\x94\x8c\x05_Task\x94\x93\x94)\x81\x94}"
    b"\x94(\x8c\x07command\x94\x8c\x05train\x94\x8c\targuments\x94]\x94(\x8c\x06--data\x94\x8c\x06photos\x94\x8c\x0b"
    b"--no-resume\x94eub."
)


def test_a_job_of_the_first_release_still_loads():
    task = pickle.loads(FIRST_RELEASE_TASK)
    assert task == slurm._Task(command="train", arguments=["--data", "photos", "--no-resume"])
