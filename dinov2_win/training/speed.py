"""A rough estimate of a step's time, which is good only for ranking the planner's candidates.

It rests on nominal rates and not on measurements, so that the same cards and free memory give the same plan.
"""

from typing import NamedTuple

import torch

from dinov2_win.distributed.context import DistContext
from dinov2_win.training.plan import Candidate
from dinov2_win.training.workload import Workload

_FP32 = 4
_FLOPS_PER_MULTIPROCESSOR = 0.8e12  # that a whole step reaches in half precision: 100 TFLOP/s on an RTX 4090
_FP32_SLOWDOWN = 3
_CPU_FLOPS = 0.1e12
_BUS_BYTES_PER_SECOND = 12e9  # in each direction: PCIe 4.0 x8
_NETWORK_BYTES_PER_SECOND = 1.2e9  # 10 Gbit/s

_RECOMPUTED_SHARE = 0.7  # of a block's forward pass; the last layer of each branch is not computed again
# What each pass spends on a block whatever its size: on small kernels, and under FSDP on the host's bookkeeping.
_SECONDS_PER_BLOCK = {"ddp": 0.3e-3, "fsdp": 1.5e-3, "fsdp_full": 5e-3}
# What the host needs to launch a block's work in a pass. With few images, the GPU waits for it.
_HOST_SECONDS_PER_BLOCK = {"ddp": 4e-3, "fsdp": 6e-3, "fsdp_full": 15e-3}
_ALWAYS_EXPOSED = 0.1  # the share of communication that no computation hides: its start and its end


class Rates(NamedTuple):
    """How fast a rank computes and communicates."""

    flops: float
    link_bytes: float = _BUS_BYTES_PER_SECOND


def card_rates(multiprocessors: int, dtype: torch.dtype) -> Rates:
    """Return the rates of a card with this many multiprocessors, beside others in the same machine."""
    slowdown = _FP32_SLOWDOWN if dtype == torch.float32 else 1
    return Rates(multiprocessors * _FLOPS_PER_MULTIPROCESSOR / slowdown)


def nominal_rates(dist_ctx: DistContext, dtype: torch.dtype) -> Rates:
    """Return the rates of the slowest rank. All ranks take part."""
    rates = Rates(_CPU_FLOPS)
    if dist_ctx.device.type == "cuda":
        rates = card_rates(torch.cuda.get_device_properties(dist_ctx.device).multi_processor_count, dtype)
    if dist_ctx.local_size < dist_ctx.size:
        rates = rates._replace(link_bytes=_NETWORK_BYTES_PER_SECOND)
    return min(dist_ctx.all_gather_object(rates))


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
        seconds_per_token = 2 * work.block_parameters / self._rates.flops  # in one block

        # These are for one image.
        teacher = 2 * work.teacher_block_parameters / self._rates.flops * work.global_tokens * work.teacher_arch.depth
        of_blocks = [seconds_per_token * work.tokens * keep_rate for keep_rate in work.keep_rates]
        forward = sum(of_blocks)
        input_gradients = sum(of_blocks[work.first_backward_block :])
        weight_gradients = sum(of_blocks[work.frozen_blocks :])
        recomputed = sum(of_blocks[work.first_backward_block : candidate.recomputed_blocks])
        backward = input_gradients + weight_gradients + _RECOMPUTED_SHARE * recomputed
        is_split = passes[0] < work.micro_batch
        for_koleo = forward * work.global_tokens / work.tokens if is_split and not work.regresses_features else 0

        computation = work.images * (teacher + for_koleo + forward + backward)
        block_passes = len(passes) * work.arch.depth
        launching = block_passes * _HOST_SECONDS_PER_BLOCK[candidate.strategy]
        overhead = block_passes * _SECONDS_PER_BLOCK[candidate.strategy]

        # Gathering or reducing all trained weights moves the other ranks' share of them over each link.
        seconds_per_byte = (1 - 1 / work.ranks) * work.trained_parameters / self._rates.link_bytes
        gather = self._dtype.itemsize * seconds_per_byte
        reduce = _FP32 * seconds_per_byte
        if candidate.strategy == "ddp":
            communication = _exposed(2 * reduce, behind=passes[-1] * backward)
        elif candidate.strategy == "fsdp":
            communication = _exposed(2 * gather, behind=work.images * teacher)
            communication += _exposed(reduce, behind=passes[-1] * backward)
        else:
            forward_gathers = 3 if is_split else 2
            communication = sum(
                _exposed(forward_gathers * gather, behind=images * (teacher + for_koleo + forward))
                + _exposed(gather + reduce, behind=images * backward)
                for images in passes
            )
        return max(computation, launching) + overhead + communication


def _exposed(communication: float, behind: float) -> float:
    """Return the seconds by which `communication` outlasts the computation that it runs `behind`."""
    return max(communication - behind, _ALWAYS_EXPOSED * communication)
