"""Count the launches, bytes and arithmetic of one training step on a simulated card, operator by operator.

    tests/cardsim/cardsim --dry --cards 4090 python scripts/profile_step.py vitl14 [key=value ...]

The step is the planner's, with its augmentation. Counts are exact, and the kernels' time is a projection.
"""

import argparse
import importlib

import torch

from dinov2_win.config import build_config, find_config, parse_overrides, read_settings, resolve
from dinov2_win.data.datasets.specs import BUNDLED_TRAIN
from dinov2_win.diagnostics.training_step import build_step_runner, build_train_step
from dinov2_win.distributed.context import DistContext

WARM_UP_STEPS = 2
ROW = "{:<36}{:<10}{:>9.0f}{:>9.2f}{:>9.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    cardsim = importlib.import_module("cardsim")

    overrides = parse_overrides(["train.num_workers=0", *args.overrides])
    config = resolve(build_config(read_settings(find_config(args.config)), overrides))
    train_step = build_train_step(DistContext(torch.device("cuda", 0)), config, config.micro_batches)
    if train_step is None:
        parser.exit(1, "The step does not fit on this card.\n")
    with build_step_runner(train_step, BUNDLED_TRAIN) as runner:
        for _ in range(WARM_UP_STEPS):
            runner.step()
        cardsim.take_operators()
        before = cardsim.counters()
        runner.step()
        total = cardsim.Counters(*(end - start for start, end in zip(before, cardsim.counters(), strict=True)))

    print(train_step.plan)
    print(f"{'Operator':<46}{'Launches':>9}{'GB':>9}{'TFLOP':>9}")
    for row in sorted(cardsim.take_operators(), key=lambda row: row.bytes):
        print(ROW.format(row.name, row.dtype, row.launches, row.bytes / 1e9, row.flops / 1e12))
    print(
        ROW.format(
            f"All, in {1000 * total.busy_seconds:.0f} ms", "", total.launches, total.bytes / 1e9, total.flops / 1e12
        )
    )


if __name__ == "__main__":
    main()
