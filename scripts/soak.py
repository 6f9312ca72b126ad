"""Kill a two-rank run at random moments, resume it each time, and compare its end with an undisturbed run's.

A checkpoint is written at every step, so many kills land in mid-save. Exits with 1 if the two differ.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from dinov2_win.storage import checkpoints

TINY = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "tiny.yaml"
STEPS = 2000  # more than the run ever reaches


def train_command(folder: Path, strategy: str, stop_at: int) -> list[str]:
    """Return the command that starts or resumes the run in `folder`."""
    arguments = ["--config", TINY, "--data", "FashionMNIST:split=TEST", "--output-dir", folder, "--device", "cpu"]
    arguments += ["--nproc", 2, "--steps", STEPS, "--stop-at", stop_at, f"parallel.strategy={strategy}"]
    return [sys.executable, "-m", "dinov2_win.train", *map(str, arguments), "evaluation.knn_every=0"]


def start_and_kill(command: list[str], rng: random.Random) -> None:
    """Kill the launcher or one of its ranks, mostly while they train and save, and sometimes while they resume."""
    line_to_await = b"Devices" if rng.random() < 0.15 else b"Step "
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        if not any(line.startswith(line_to_await) for line in process.stdout):
            sys.exit(f"The run ended by itself, with exit code {process.wait()}.")
        time.sleep(rng.uniform(0, 0.6))

        launcher = psutil.Process(process.pid)
        ranks = [child for child in launcher.children(recursive=True) if "spawn_main" in str(child.cmdline())]
        rng.choice([launcher, *ranks]).kill()
        process.communicate(timeout=60)  # returns once no descendant holds the pipe


def train_until(folder: Path, strategy: str, step: int) -> checkpoints.Checkpoint:
    """Let the run in `folder` reach `step` undisturbed, and return its last checkpoint."""
    subprocess.run(train_command(folder, strategy, stop_at=step), check=True, stdout=subprocess.DEVNULL)
    return checkpoints.Checkpoint.open(checkpoints.saved_folders(folder / "checkpoints")[-1])


def main() -> int:
    """Run the test, and return the exit code."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--strategy", default="fsdp")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        killed = Path(scratch, "killed")
        command = [*train_command(killed, args.strategy, stop_at=STEPS), "train.checkpoint_every=1"]
        mid_save = 0
        for _ in range(args.kills):
            start_and_kill(command, rng)
            if any(killed.glob("checkpoints/*.partial")):
                mid_save += 1

        newest = checkpoints.newest(killed / "checkpoints")
        last_step = 3 + (newest.state["step"] if newest else 0)
        actual = train_until(killed, args.strategy, last_step).checksums
        expected = train_until(Path(scratch, "undisturbed"), args.strategy, last_step).checksums

    verdict = "identical" if actual == expected else "DIFFERENT"
    print(f"{args.kills} kills, {mid_save} in mid-save: after {last_step} steps, weights and optimizer are {verdict}.")
    return 0 if actual == expected else 1


if __name__ == "__main__":
    sys.exit(main())
