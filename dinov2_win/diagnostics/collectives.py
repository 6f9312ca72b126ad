"""Times collectives on each backend, beside plain Gloo and a plain copy."""

from functools import partial

import torch
import torch.distributed as dist

from dinov2_win.diagnostics.measurement import Candidates, Row, median_seconds, millisecond_rows, speedup_row
from dinov2_win.distributed.connect import candidate_groups
from dinov2_win.distributed.context import DistContext

_ELEMENTS = 16 << 20  # 64 MiB in fp32
_PLAIN_GLOO = "all-reduce, plain Gloo, CPU tensor"


def measure_collectives(dist_ctx: DistContext, rounds: int) -> list[Row]:
    """Time an all-reduce and an all-gather on each backend that works here."""
    tensor = torch.zeros(_ELEMENTS, device=dist_ctx.device)
    shards = list(tensor.chunk(dist_ctx.size))
    own_shard = shards[0].clone()
    cpu_tensor = tensor.cpu()
    copy = tensor.clone()

    groups, plain_gloo = candidate_groups(dist_ctx)
    candidates: Candidates = {
        "plain copy": lambda: copy.copy_(tensor),
        _PLAIN_GLOO: lambda: plain_gloo.allreduce([cpu_tensor]).wait(),
    }
    for backend, group in groups.items():
        candidates[f"all-reduce, {backend}"] = partial(dist.all_reduce, tensor, group=group)
        candidates[f"all-gather, {backend}"] = partial(dist.all_gather, shards, own_shard, group=group)
    seconds = median_seconds(dist_ctx, candidates, rounds)

    all_reduces = [f"all-reduce, {backend}" for backend in groups]
    fastest = min(all_reduces, key=lambda name: seconds[name])
    speedup = speedup_row(f"{fastest} against plain Gloo", seconds[fastest], baseline_seconds=seconds[_PLAIN_GLOO])
    return [*millisecond_rows(seconds), speedup]
