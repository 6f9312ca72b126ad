"""64 MiB collectives on each backend, beside plain Gloo and a plain copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from dinov2_win.diagnostics.rounds import interleaved
from dinov2_win.diagnostics.rows import Row, milliseconds
from dinov2_win.distributed.connect import rival_groups
from dinov2_win.distributed.context import World

_ELEMENTS = 16 << 20


def measure(world: World, rounds: int) -> list[Row]:
    data = torch.zeros(_ELEMENTS, device=world.device)
    shard, on_host, copy = data.chunk(world.size)[0].clone(), data.cpu(), data.clone()
    groups, plain_gloo = rival_groups(world)
    rivals: dict[str, Callable[[], Any]] = {
        "plain copy": lambda: copy.copy_(data),
        "all-reduce, plain Gloo, CPU tensor": lambda: plain_gloo.allreduce([on_host]).wait(),
    }
    for name, group in groups.items():
        rivals[f"all-reduce, {name}"] = partial(dist.all_reduce, data, group=group)
        rivals[f"all-gather, {name}"] = partial(dist.all_gather, list(data.chunk(world.size)), shard, group=group)
    medians = interleaved(world, rivals, 5 * rounds)
    best = min(groups, key=lambda name: medians[f"all-reduce, {name}"])
    ratio = medians["all-reduce, plain Gloo, CPU tensor"] / medians[f"all-reduce, {best}"]
    return [*milliseconds(medians), Row(f"all-reduce, {best} against plain Gloo", ratio, "x as fast")]
