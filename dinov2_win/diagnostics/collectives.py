"""64 MiB collectives on each backend, beside plain Gloo and a plain copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from dinov2_win.diagnostics.rounds import interleaved
from dinov2_win.diagnostics.rows import Row, milliseconds
from dinov2_win.distributed.connect import candidate_groups
from dinov2_win.distributed.context import DistContext

_ELEMENTS = 16 << 20


def measure(dist_ctx: DistContext, rounds: int) -> list[Row]:
    data = torch.zeros(_ELEMENTS, device=dist_ctx.device)
    shard, on_host, copy = data.chunk(dist_ctx.size)[0].clone(), data.cpu(), data.clone()
    groups, plain_gloo = candidate_groups(dist_ctx)
    candidates: dict[str, Callable[[], Any]] = {
        "plain copy": lambda: copy.copy_(data),
        "all-reduce, plain Gloo, CPU tensor": lambda: plain_gloo.allreduce([on_host]).wait(),
    }
    for name, group in groups.items():
        candidates[f"all-reduce, {name}"] = partial(dist.all_reduce, data, group=group)
        candidates[f"all-gather, {name}"] = partial(
            dist.all_gather, list(data.chunk(dist_ctx.size)), shard, group=group
        )
    medians = interleaved(dist_ctx, candidates, 5 * rounds)
    best = min(groups, key=lambda name: medians[f"all-reduce, {name}"])
    ratio = medians["all-reduce, plain Gloo, CPU tensor"] / medians[f"all-reduce, {best}"]
    return [*milliseconds(medians), Row(f"all-reduce, {best} against plain Gloo", ratio, "x as fast")]
