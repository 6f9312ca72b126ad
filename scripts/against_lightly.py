"""Our ViT-S/14 step beside lightly-train's, on the CPU, taking turns step by step.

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

BATCH = 8
MARK = "STEP DONE"


def end_turn() -> None:
    print(f"\n{MARK}", flush=True)
    if not sys.stdin.readline():
        os._exit(0)


def play_theirs(photos: str) -> None:
    os.environ["LIGHTLY_TRAIN_EVENTS_DISABLED"] = "1"  # or it sends usage analytics
    import lightly_train
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(lambda *_: end_turn())
    lightly_train.pretrain(
        out=str(Path(photos).with_name("lightly")),
        data=photos,
        model="dinov2/vits14-noreg-notpretrained",
        method="dinov2",
        batch_size=BATCH,
        num_workers=0,
        accelerator="cpu",
        precision="32-true",
        model_args={"drop_path_rate": 0.0},
    )


def play_ours(photos: str, activation_checkpointing: bool) -> None:
    from dinov2_win.system import processes

    processes.prepare_for_torch()
    from dinov2_win.config import build_config, find_config, parse_overrides, read_settings
    from dinov2_win.diagnostics.steps import from_files, make_trainer
    from dinov2_win.distributed.context import DistContext

    settings = [f"train.batch_size_per_gpu={BATCH}", "student.drop_path_rate=0", "train.centering=centering"]
    config = build_config(read_settings(find_config("vits14")), parse_overrides(settings))
    with from_files(
        make_trainer(DistContext(), config, activation_checkpointing=activation_checkpointing), photos
    ) as stepper:
        while stepper.step():
            end_turn()


def finish_turn(player: "subprocess.Popen[str]") -> None:
    assert player.stdout
    if not any(MARK in line for line in iter(player.stdout.readline, "")):
        sys.exit(f"{player.args!r} ended early.")


def peak_gib(pid: int) -> float:
    if sys.platform == "win32":
        return psutil.Process(pid).memory_info().peak_wset / 2**30
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20


def compare(their_python: str, rounds: int, scratch: Path) -> None:
    from dinov2_win.diagnostics.photos import write_photos
    from dinov2_win.system import host_memory

    photos = write_photos(scratch / "photos", (500, 375), BATCH * (rounds + 2))
    players: dict[str, subprocess.Popen[str]] = {}
    seconds: dict[str, list[float]] = {}
    try:
        for name, python in {
            "lightly-train": their_python,
            "ours": sys.executable,
            "checkpointing": sys.executable,
        }.items():
            if name == "ours":  # as our launcher does for its ranks; lightly-train has started by now
                host_memory.tune_allocator_of_children()
            words = [python, __file__, str(photos), "--play", name]
            players[name] = subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, errors="replace"
            )
            finish_turn(players[name])  # the first step warms up
        for _ in range(rounds):
            for name, player in players.items():
                start = time.perf_counter()
                print(file=player.stdin, flush=True)
                finish_turn(player)
                seconds.setdefault(name, []).append(time.perf_counter() - start)
        found = {name: (statistics.median(seconds[name]), peak_gib(player.pid)) for name, player in players.items()}
    finally:
        for player in players.values():
            player.kill()
            player.wait()
    their_step, their_peak = found["lightly-train"]
    for name, (step, peak) in found.items():
        print(f"{name:14} {step:6.2f} s ({their_step / step:.2f}x as fast)  {peak:5.2f} GiB ({peak / their_peak:.2f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="the Python that has lightly-train")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--play", help=argparse.SUPPRESS)  # this process is one player, and `path` its images
    args = parser.parse_args()
    if args.play == "lightly-train":
        play_theirs(args.path)
    elif args.play:
        play_ours(args.path, activation_checkpointing=args.play == "checkpointing")
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            compare(args.path, args.rounds, Path(scratch))


if __name__ == "__main__":
    main()
