"""What `doctor` finds out on the cards: whether their gradients are the CPU's, and what each further card gains."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from dinov2_win.config import Config, build_config, find_config, read_settings, resolve, with_values
from dinov2_win.data.datasets.specs import BUNDLED_TRAIN
from dinov2_win.diagnostics.training_step import build_step_runner, build_train_step
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.parallel.planner.card_choice import CardChoice, LeftOpen
from dinov2_win.parallel.planner.rates import SLOTS, Machine, measure_machine
from dinov2_win.parallel.planner.workload import Workload
from dinov2_win.training import train_state

_MODELS = {"ViT-S": "vit_small", "ViT-B": "vit_base", "ViT-L": "vit_large"}
_SECOND_SLOTS = (12e9, 3e9)  # bytes in a second: a good one, and a poor one


def examine_cards(dist_ctx: DistContext) -> tuple[str, float, list[str]]:
    """Return the precision, the least cosine between a block's gradient and the CPU's, and the `forecast_gains`.

    All ranks take part, and the main one's result counts.
    """
    logging.disable(logging.INFO)
    precision = dist_ctx.precision("auto")
    forecasts = forecast_gains(measure_machine(dist_ctx, precision), precision)

    demo = with_values(_preset("demo"), {"train.num_workers": 0, "train.compile": False})
    on_cards = first_gradients(dist_ctx, demo, micro_batches=1)
    on_cpu = first_gradients(DistContext(), demo, micro_batches=dist_ctx.size) if dist_ctx.is_main else on_cards
    return precision, min(cosines_by_block(on_cards, on_cpu).values()), forecasts


def first_gradients(
    dist_ctx: DistContext, config: Config, micro_batches: int, data: str = BUNDLED_TRAIN
) -> dict[str, Tensor]:
    """Take a step with this many micro-batches for each rank, and return its whole gradients, up to their clipping."""
    train_step = build_train_step(dist_ctx, config, micro_batches)
    if train_step is None:
        raise UserError("Too little memory is free for a step. Close other programs.")
    with build_step_runner(train_step, data) as runner:
        runner.step(is_last=True)
    # After one step, AdamW's first moment is a fixed share of the gradient.
    state = train_step.optimizer.state_dict()
    moments = {name.removeprefix("exp_avg."): value for name, value in state.items() if name.startswith("exp_avg.")}
    return {name: moment.cpu() for name, moment in train_state.gather_tensors(moments)}


def cosines_by_block(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Compare the gradients of each block, of the rest of the backbone, and of each head."""
    names_by_part: dict[str, list[str]] = {}
    for name in expected:
        words = name.split(".")
        names_by_part.setdefault(".".join(words[:3] if words[1] == "blocks" else words[:1]), []).append(name)

    def joined(gradients: Mapping[str, Tensor], names: list[str]) -> Tensor:
        return torch.cat([gradients[name].flatten() for name in names]).double()

    return {
        part: float(torch.cosine_similarity(joined(actual, names), joined(expected, names), dim=0, eps=0))
        for part, names in names_by_part.items()
    }


def forecast_gains(machine: Machine, precision: str) -> list[str]:
    """Return sentences on the link, and on how much faster than one card several would adapt a released model."""
    count = len(machine.cards)
    if count > 1:
        gains = _describe_gains(machine, precision)
        return [machine.describe_link(), f"Against the best card alone, the {count} cards should adapt {gains}."]
    return [
        f"With a second such card, on {SLOTS[link]}, it should adapt "
        f"{_describe_gains(Machine(2 * machine.cards, link), precision)}."
        for link in _SECOND_SLOTS
    ]


def _describe_gains(machine: Machine, precision: str) -> str:
    parts = []
    for name, arch in _MODELS.items():
        config = resolve(with_values(_preset("finetune"), {"student.arch": arch, "train.steps": 1}))
        work = Workload(config, len(machine.cards))
        gain = CardChoice(machine, work, precision, LeftOpen(precision=True)).gain()
        if gain:
            parts.append(f"{name} {gain:.1f} times as fast")
    return ", ".join(parts) or "no model that also fits on one"


def _preset(name: str) -> Config:
    return build_config(read_settings(find_config(name)))
