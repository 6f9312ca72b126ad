"""Which cards a command that trains no backbone is better without. Its ranks get equal shares of the images."""

from collections.abc import Sequence

from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import CardsLeftOut
from dinov2_win.system import card_speed, hardware

_CLEARLY_FASTER = 1.25  # Fewer cards must be this much faster, since decoding may set the pace instead.
_CLEARLY_SMALLER = 0.8  # of the most free memory
_NO_ROOM = "the work would not fit in video memory"


def review_cards(dist_ctx: DistContext, budgets: Sequence[int]) -> None:
    """Have the launcher leave out cards that are nearly full or far slower, given each rank's free bytes."""
    full = [rank for rank, budget in enumerate(budgets) if budget <= card_speed.TRIAL_BYTES]
    if len(full) == len(budgets):
        return
    if full:
        raise CardsLeftOut(_NO_ROOM, full)
    device = dist_ctx.device
    flops = card_speed.product_flops(device, hardware.DTYPES[card_speed.best_precision(device)])
    hardware.forget_trials(device)
    leave_out_slow_cards(dist_ctx.all_gather_object(flops))


def leave_out_slow_cards(flops: Sequence[float]) -> None:
    """Raise `CardsLeftOut` if fewer cards would be clearly faster. The slowest one sets the pace for all."""
    fastest_first = sorted(range(len(flops)), key=lambda rank: -flops[rank])
    speeds = {count: count * flops[rank] for count, rank in enumerate(fastest_first, start=1)}
    best = max(speeds.values())
    kept = max(count for count, speed in speeds.items() if _CLEARLY_FASTER * speed >= best)
    if kept < len(flops):
        share = speeds[len(flops)] / speeds[kept]
        raise CardsLeftOut(f"the work would be about {share:.0%} as fast", sorted(fastest_first[kept:]))


def leave_out_smallest_card(budgets: Sequence[int]) -> None:
    """After running out of memory, raise `CardsLeftOut` if one card has clearly less than another."""
    if min(budgets) < _CLEARLY_SMALLER * max(budgets):
        raise CardsLeftOut(_NO_ROOM, [budgets.index(min(budgets))])
