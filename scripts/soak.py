"""Kills a two-rank run at random moments, resuming it each time, and compares its end with an undisturbed run's.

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

from dinov2_win.weights import checkpoints

TINY = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "tiny.yaml"


def command(folder: Path, strategy: str, last_step: int) -> list[str]:
    arguments = ["--config", TINY, "--data", "FashionMNIST:split=TEST", "--output-dir", folder, "--device", "cpu"]
    arguments += ["--nproc", 2, "--steps", 2000, "--stop-at", last_step, f"parallel.strategy={strategy}"]
    return [sys.executable, "-m", "dinov2_win.train", *map(str, arguments), "evaluation.knn_every=0"]


def kill_once(words: list[str], rng: random.Random) -> None:
    """Mostly while it trains and saves, sometimes while it resumes; the launcher or one of its ranks."""
    cue = b"Devices" if rng.random() < 0.15 else b"Step "
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        if not any(line.startswith(cue) for line in process.stdout):
            sys.exit(f"The run ended by itself, with exit code {process.wait()}.")
        time.sleep(rng.uniform(0, 0.6))
        launcher = psutil.Process(process.pid)
        family = launcher.children(recursive=True)
        rng.choice([launcher, *(child for child in family if "spawn_main" in str(child.cmdline()))]).kill()
        process.communicate(timeout=60)  # returns once no descendant holds the pipe


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--strategy", default="fsdp")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, mid_save = random.Random(args.seed), 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        killed, calm = Path(scratch, "killed"), Path(scratch, "calm")
        for _ in range(args.kills):
            kill_once([*command(killed, args.strategy, 2000), "train.checkpoint_every=1"], rng)
            mid_save += any(killed.glob("checkpoints/*.partial"))
        reached = checkpoints.newest(killed / "checkpoints")
        last_step = 3 + (reached.state["step"] if reached else 0)
        ends = []
        for folder in (killed, calm):
            subprocess.run(command(folder, args.strategy, last_step), check=True, stdout=subprocess.DEVNULL)
            ends.append(checkpoints.Checkpoint.open(checkpoints.saved_folders(folder / "checkpoints")[-1]).checksums)
    verdict = "identical" if ends[0] == ends[1] else "DIFFERENT"
    print(f"{args.kills} kills, {mid_save} in mid-save: after {last_step} steps, weights and optimiser are {verdict}.")
    return int(ends[0] != ends[1])


if __name__ == "__main__":
    sys.exit(main())
