"""Time our ViT-S/14 step beside lightly-train's on the CPU. Each runs in a worker process, and they take turns.

lightly-train is AGPL, so it runs from an environment of its own:

    python -m venv lightly && lightly/bin/pip install lightly-train
    python scripts/against_lightly.py lightly/bin/python
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

BATCH_SIZE = 8
STEP_DONE = "STEP DONE"


def end_turn() -> None:
    """In a worker, report that a step is done, and wait for the line that starts the next one."""
    print(f"\n{STEP_DONE}", flush=True)
    if not sys.stdin.readline():
        os._exit(0)


def train_with_lightly(photos: str) -> None:
    """Take a step of lightly-train in each turn."""
    os.environ["LIGHTLY_TRAIN_EVENTS_DISABLED"] = "1"  # or it sends usage analytics
    import lightly_train
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(lambda *_: end_turn())
    lightly_train.pretrain(
        out=str(Path(photos).with_name("lightly")),
        data=photos,
        model="dinov2/vits14-noreg-notpretrained",
        method="dinov2",
        batch_size=BATCH_SIZE,
        num_workers=0,
        accelerator="cpu",
        precision="32-true",
        model_args={"drop_path_rate": 0.0},
    )


def train_with_dinov2_win(photos: str, activation_checkpointing: bool) -> None:
    """Take one of our steps in each turn."""
    from dinov2_win.system import processes

    processes.prepare_for_torch()
    from dinov2_win.config import build_config, find_config, parse_overrides, read_settings
    from dinov2_win.diagnostics.training_step import build_step_runner, build_train_step
    from dinov2_win.distributed.context import DistContext

    settings = [f"train.batch_size_per_gpu={BATCH_SIZE}", "student.drop_path_rate=0", "train.centering=centering"]
    settings.append(f"train.activation_checkpointing={activation_checkpointing}")
    config = build_config(read_settings(find_config("vits14")), parse_overrides(settings))
    train_step = build_train_step(DistContext(), config)
    assert train_step, "The step does not fit in this machine's memory."
    with build_step_runner(train_step, photos) as runner:
        while True:
            runner.step()
            end_turn()


def wait_for_step(worker: "subprocess.Popen[str]") -> None:
    """Read a worker's output until it reports that its step is done."""
    assert worker.stdout
    if not any(STEP_DONE in line for line in worker.stdout):
        sys.exit(f"{worker.args!r} ended early.")


def peak_gib(pid: int) -> float:
    """Return the most memory that a process has held."""
    if sys.platform == "win32":
        return psutil.Process(pid).memory_info().peak_wset / 2**30
    status = Path(f"/proc/{pid}/status").read_text()
    kibibytes = status.partition("VmHWM:")[2].split()[0]
    return int(kibibytes) / 2**20


def compare(lightly_python: str, rounds: int, scratch: Path) -> None:
    """Print each worker's median time for a step, and its peak memory."""
    from dinov2_win.diagnostics.suite import IMAGENET_SIZE, write_photos
    from dinov2_win.system import host_memory

    photos = write_photos(scratch / "photos", IMAGENET_SIZE, count=BATCH_SIZE * (rounds + 2))
    workers: dict[str, subprocess.Popen[str]] = {}

    def start_worker(name: str, python: str) -> None:
        command = [python, __file__, str(photos), "--worker", name]
        workers[name] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, errors="replace"
        )
        wait_for_step(workers[name])  # the first step warms up

    try:
        start_worker("lightly-train", lightly_python)
        host_memory.tune_allocator_of_children()  # as our launcher does for its ranks
        start_worker("ours", sys.executable)
        start_worker("checkpointing", sys.executable)

        seconds: dict[str, list[float]] = {name: [] for name in workers}
        for _ in range(rounds):
            for name, worker in workers.items():
                start = time.perf_counter()
                print(file=worker.stdin, flush=True)
                wait_for_step(worker)
                seconds[name].append(time.perf_counter() - start)
        peaks = {name: peak_gib(worker.pid) for name, worker in workers.items()}
    finally:
        for worker in workers.values():
            worker.kill()
            worker.wait()

    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name in workers:
        speedup = medians["lightly-train"] / medians[name]
        memory_ratio = peaks[name] / peaks["lightly-train"]
        print(
            f"{name:14} {medians[name]:6.2f} s ({speedup:.2f}x as fast)  {peaks[name]:5.2f} GiB ({memory_ratio:.2f}x)"
        )


def main() -> None:
    """Run the comparison, or one of its workers."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="the Python that has lightly-train")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--worker", help=argparse.SUPPRESS)  # this process is that worker, and `path` is its images
    args = parser.parse_args()
    if args.worker == "lightly-train":
        train_with_lightly(args.path)
    elif args.worker:
        train_with_dinov2_win(args.path, activation_checkpointing=args.worker == "checkpointing")
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            compare(args.path, args.rounds, Path(scratch))


if __name__ == "__main__":
    main()
