"""Check the planner against torch's CUDA allocator, with dry runs of `train` on simulated cards.

Each run takes two steps, measures k-NN before and after them, and saves a checkpoint. A plan that several card sizes
choose is run once, on the smallest. Exits with 1 if a run fails, or if an estimate is over 10% off the peak.
The largest presets need about 12 GiB of RAM and 30 GB in the temporary folder.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from dinov2_win.config import build_config, find_config, parse_overrides, read_settings, resolve
from dinov2_win.config.loading import PRESETS
from dinov2_win.methods import method_class
from dinov2_win.parallel.planner.plan import Candidate
from dinov2_win.parallel.planner.search import CandidateSearch
from dinov2_win.parallel.planner.speed import Rates
from dinov2_win.parallel.planner.workload import Workload
from dinov2_win.system.hardware import DTYPES, GIB, KERNEL_BYTES

CARDSIM = Path(__file__).resolve().parent.parent / "tests" / "cardsim" / "cardsim"
CONTEXT_BYTES = 300 << 20  # what the CUDA context takes of a simulated card
RATES = Rates(flops=181e12, link_bytes=12e9)  # as a run rounds those of RTX 4090s on PCIe 4.0 x8
TOLERANCE = 0.1
NEED_WEIGHTS = {"distill", "highres"}  # from --set distill.teacher=... or student.pretrained_weights=...
PRECISIONS = ["fp16", "bf16"]
ROW = "{:<14}{:<7}{:<11}{:<14}{:<38}{:>8}{:>10}{:>8}{:>8}  {}"


class Case(NamedTuple):
    preset: str
    cards: int
    precision: str
    settings: tuple[str, ...]  # as `key=value`


class DryRunFailed(Exception):
    pass


def sizes_by_plan(case: Case, card_sizes: list[int]) -> dict[Candidate | None, list[int]]:
    """Return the sizes in GiB, smallest first, at which the planner chooses each plan. None is a refusal."""
    overrides = parse_overrides(case.settings)
    config = build_config(read_settings(find_config(case.preset)), overrides)
    start = method_class(config).start(config, frozenset(overrides))
    config = start.config
    config = resolve(config, ranks=case.cards)
    dtype = DTYPES[case.precision]
    sizes = defaultdict(list)
    for gib in sorted(card_sizes):
        budget = gib * GIB - CONTEXT_BYTES - KERNEL_BYTES
        sizes[
            CandidateSearch(Workload(config, case.cards, start.record), budget, dtype, "cuda", RATES).fastest()
        ].append(gib)
    return sizes


def dry_run(case: Case, gib: int, plan: Candidate) -> tuple[int, int]:
    """Return the run's own estimate and its largest rank's peak, in bytes.

    A busy machine may measure other speeds, so the run is given the strategy and the size of a pass. It must find the
    number of recomputed blocks itself.
    """
    card = f"card:{gib}:8.9:100000:1000000"  # so fast that the host never waits for it
    simulator = [str(CARDSIM), "--dry", "--link", "10000", "--cards", ",".join([card] * case.cards)]
    train = [sys.executable, "-m", "dinov2_win.train", "--config", case.preset, "--steps", "2", *case.settings]
    train += ["--data", "FashionMNIST:split=TRAIN", "--val-data", "FashionMNIST:split=TEST", "train.num_workers=0"]
    train += ["--nproc", str(case.cards), f"train.precision={case.precision}", f"parallel.strategy={plan.strategy}"]
    train.append(f"train.images_per_forward={plan.images_per_forward}")
    if case.preset != "demo":
        train.append("evaluation.max_images=128")  # a whole batch for each rank
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*simulator, *train, "--output-dir", folder],
            env=os.environ | {"CARDSIM_PYTHON": sys.executable},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        logs = "".join(path.read_text("utf-8") for path in Path(folder).glob("logs/log.txt*"))
    if done.returncode:
        raise DryRunFailed(f"It exited with {done.returncode}:\n{done.stdout}")
    for expected in (f"Using {case.precision}", f"for {plan}", "Step 2: k-NN", "Saved "):
        if expected not in logs:
            raise DryRunFailed(f"Its log lacks {expected!r}:\n{logs}")
    # The console rounds these figures, too coarsely for a small model.
    estimates = re.findall(r"Estimated peak: (\d+) bytes", logs)
    peaks = re.findall(r"Allocator peak: (\d+) bytes", logs)
    if len(peaks) < case.cards:
        raise DryRunFailed(f"Not every rank logged its peak:\n{logs}")
    return int(estimates[0]), max(map(int, peaks))


def check(case: Case, plan: Candidate | None, sizes: list[int]) -> bool:
    """Print one row of the table, and return whether it passed."""
    cells = [case.preset, case.cards, case.precision, ", ".join(map(str, sizes))]
    if plan is None:
        print(ROW.format(*cells, "refused", *[""] * 5), flush=True)
        return True
    sharding = plan.strategy if case.cards > 1 else "one rank"
    cells += [f"{sharding}, {plan.images_per_forward} images, {plan.recomputed_blocks} recomputed", sizes[0]]
    try:
        estimate, peak = dry_run(case, sizes[0], plan)
    except DryRunFailed as failure:
        print(ROW.format(*cells, "", "", "", f"FAILED. {failure}"), flush=True)
        return False
    error = estimate / peak - 1
    passed = abs(error) <= TOLERANCE
    figures = (f"{estimate / GIB:.3f}", f"{peak / GIB:.3f}", f"{error:+.1%}")
    print(ROW.format(*cells, *figures, "ok" if passed else "MISSED"), flush=True)
    return passed


def main() -> int:
    presets = sorted(path.stem for path in PRESETS.glob("*.yaml"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", nargs="+", choices=presets, default=sorted({*presets} - NEED_WEIGHTS))
    parser.add_argument("--cards", nargs="+", type=int, choices=(1, 2), default=[1, 2], help="how many")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS[:1])
    parser.add_argument("--gib", nargs="+", type=int, default=[8, 12, 16, 24], help="each card's memory")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="such as student.arch=vit_large")
    args = parser.parse_args()

    print("Dry runs on simulated cards, in GiB. Each plan is run once, on the smallest card that chooses it.")
    print(ROW.format("Preset", "Cards", "Precision", "Card sizes", "Plan", "Run on", "Estimate", "Peak", "Error", ""))
    cases = itertools.starmap(Case, itertools.product(args.preset, args.cards, args.precision, [tuple(args.set)]))
    results = []
    for case in cases:
        for plan, sizes in sizes_by_plan(case, args.gib).items():
            results.append(check(case, plan, sizes))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
