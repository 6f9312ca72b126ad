"""A rough estimate of a step's time, which is good for ranking the planner's candidates and for choosing cards."""

from typing import NamedTuple

import torch

from dinov2_win.methods.costs import Pass
from dinov2_win.parallel.planner.plan import Candidate
from dinov2_win.parallel.planner.workload import Workload, block_parameters

_SHARE_OF_PEAK = 0.62  # of a large product's FLOP/s, which a whole step reaches
_FLOPS_PER_BYTE = 180  # that a card multiplies in half precision while it moves one byte through its memory
_UPDATE_BYTES = 48  # for each value: its norm, AdamW and the moving average

_RECOMPUTED_SHARE = 0.7  # of a block's forward pass; the last layer of each branch is not computed again
# What each pass spends on a block whatever its size: on small kernels, and under FSDP on the host's bookkeeping.
_SECONDS_PER_BLOCK = {"ddp": 0.3e-3, "fsdp_heads": 0.4e-3, "fsdp": 1.5e-3, "fsdp_full": 5e-3}
# What the host needs to launch a block's work in a pass. With few images, the GPU waits for it.
_HOST_SECONDS_PER_BLOCK = {"ddp": 4e-3, "fsdp_heads": 5e-3, "fsdp": 6e-3, "fsdp_full": 15e-3}
_ALWAYS_EXPOSED = 0.1  # the share of communication that no computation hides: its start and its end


class Rates(NamedTuple):
    """How fast a rank computes and communicates."""

    flops: float  # in a large matrix product
    link_bytes: float  # in a second, in each direction


class SpeedModel:
    """Estimates the time of a workload under any `Candidate`."""

    def __init__(self, work: Workload, dtype: torch.dtype, rates: Rates) -> None:
        self._work = work
        self._dtype = dtype
        self._rates = rates

    def seconds(self, candidate: Candidate) -> float:
        """Return the time of a step: its computation, and the communication that this does not hide."""
        work = self._work
        passes = work.passes(candidate.images_per_forward)
        flops = _SHARE_OF_PEAK * self._rates.flops
        seconds_per_token = 2 * work.block_parameters / flops  # in one block

        # These are for one image.
        others = work.passes_without_gradients
        teacher = sum(_forward_flops(own) for own in others if not own.only_if_split) / flops
        of_blocks = [seconds_per_token * work.tokens * keep_rate for keep_rate in work.keep_rates]
        forward = sum(of_blocks)
        input_gradients = sum(of_blocks[work.first_backward_block :])
        weight_gradients = sum(of_blocks[work.frozen_blocks :])
        recomputed = sum(of_blocks[work.first_backward_block : candidate.recomputed_blocks])
        backward = input_gradients + weight_gradients + _RECOMPUTED_SHARE * recomputed
        is_split = passes[0] < work.micro_batch
        again = forward * sum(own.tokens for own in others if own.only_if_split) / work.tokens if is_split else 0

        computation = work.images * (teacher + again + forward + backward)
        block_passes = len(passes) * work.arch.depth
        launching = block_passes * _HOST_SECONDS_PER_BLOCK[candidate.strategy]
        overhead = block_passes * _SECONDS_PER_BLOCK[candidate.strategy]

        update = work.held_parameters(candidate.strategy) * _UPDATE_BYTES * _FLOPS_PER_BYTE / self._rates.flops

        # A gather or a reduce-scatter moves the other ranks' share over each link. An all-reduce is one of each.
        seconds_per_value = (1 - 1 / work.ranks) * self._dtype.itemsize / self._rates.link_bytes
        sharded = work.sharded_parameters[candidate.strategy]
        gather = sharded * seconds_per_value
        reduce = (2 * work.trained_parameters - sharded) * seconds_per_value
        if candidate.strategy != "fsdp_full":
            communication = _exposed(2 * gather, behind=work.images * teacher)
            communication += _exposed(reduce, behind=passes[-1] * backward)
        else:
            forward_gathers = 3 if is_split else 2
            communication = sum(
                _exposed(forward_gathers * gather, behind=images * (teacher + again + forward))
                + _exposed(gather + reduce, behind=images * backward)
                for images in passes
            )
        return max(computation, launching) + overhead + communication + update


def _forward_flops(own: Pass) -> float:
    return 2 * block_parameters(own.network) * own.tokens * own.network.module.backbone.arch.depth


def _exposed(communication: float, behind: float) -> float:
    """Return the seconds by which `communication` outlasts the computation that it runs `behind`."""
    return max(communication - behind, _ALWAYS_EXPOSED * communication)
