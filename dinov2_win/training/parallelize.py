"""Spreading finished networks over the ranks with DDP or FSDP2. Nothing else knows which is in use."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from dinov2_win.data.loader import MicroBatch
from dinov2_win.distributed.context import DistContext
from dinov2_win.method.network import Network, Outputs
from dinov2_win.system.host_memory import keep_large_blocks
from dinov2_win.system.torch_private import forget_forward_order
from dinov2_win.training.timing import StepClock

ONE_UNIT_LIMIT = 100_000_000  # parameters up to which FSDP's buffers may span a whole network


class StudentTeacher:
    """Student and teacher on one device, with uninitialised fp32 weights. They come in on the meta device."""

    sharded = False

    def __init__(self, student: Network, teacher: Network, dist_ctx: DistContext) -> None:
        self.student: Callable[[MicroBatch], Outputs] = student.to_empty(device=dist_ctx.device)
        self.teacher: Callable[[MicroBatch], Outputs] = teacher.to_empty(device=dist_ctx.device)
        self.student_weights: dict[str, Tensor] = dict(student.named_parameters())
        self.teacher_weights: dict[str, Tensor] = dict(teacher.named_parameters())

    def start_step(self) -> None:
        """Before the teacher's first forward pass."""

    def micro_batch(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        """Around the student's forward and backward pass. Gradients are averaged over ranks by the `last` one."""
        return contextlib.nullcontext()

    def release_teacher(self) -> None:
        """After the teacher's last forward pass of a step."""

    def clear_gradients(self) -> None:
        for weight in self.student_weights.values():
            weight.grad = None


class DDPStudentTeacher(StudentTeacher):
    def __init__(self, student: Network, teacher: Network, dist_ctx: DistContext) -> None:
        super().__init__(student, teacher, dist_ctx)
        # DDP turns gradients that exist into views of its buckets at once. Any others become views only in the first
        # backward pass that it synchronizes, so the first step would accumulate into a second copy.
        for weight in student.parameters():
            weight.grad = torch.zeros_like(weight)
        self.student = self._ddp = nn.parallel.DistributedDataParallel(
            student, process_group=dist_ctx.device_group, gradient_as_bucket_view=True, init_sync=False
        )

    def micro_batch(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if last else self._ddp.no_sync()

    def clear_gradients(self) -> None:
        self._ddp.zero_grad(set_to_none=False)  # they are DDP's buckets: new ones would take the memory twice


class FSDPStudentTeacher(StudentTeacher):
    """With `full`, each module is gathered for each use. Otherwise once a step, so ranks may do unequal work."""

    sharded = True

    def __init__(
        self,
        student: Network,
        teacher: Network,
        dist_ctx: DistContext,
        dtype: torch.dtype,
        full: bool,
        clock: StepClock,
    ) -> None:
        if dist_ctx.device.type == "cpu":
            keep_large_blocks()  # FSDP frees its buffers at every step, and a CPU has no caching allocator
        mesh = DeviceMesh.from_group(cast(Any, dist_ctx.device_group), dist_ctx.device.type)
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # A CPU cannot overlap reductions with backward: one for each block would only make the ranks wait more often.
        by_block = (
            full or dist_ctx.device.type != "cpu" or sum(w.numel() for w in student.parameters()) > ONE_UNIT_LIMIT
        )
        for network in (student, teacher):
            parts = (*network.backbone.blocks, network.dino_head, network.ibot_head) if by_block else ()
            for module in filter(None, (*parts, network)):
                fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=full)
                module.register_forward_pre_hook(lambda *_: clock.gathering.start(), prepend=True)
                module.register_forward_pre_hook(lambda *_: clock.gathering.stop())
        super().__init__(student, teacher, dist_ctx)
        self._full, self._root = full, cast(FSDPModule, student)
        self._teacher_modules, self._student_modules = (
            [module for module in network.modules() if isinstance(module, FSDPModule)] for network in (teacher, student)
        )

    def start_step(self) -> None:
        """Gather in the background. One module at a time, the ranks would wait for each other at every block."""
        for module in [] if self._full else self._teacher_modules + self._student_modules:
            module.unshard(async_op=True)

    @contextlib.contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        self._root.set_requires_gradient_sync(last or self._full)
        self._root.set_reshard_after_backward(last or self._full)
        yield

    def release_teacher(self) -> None:
        """No backward pass does this for the teacher, and weights that stay gathered would miss the EMA."""
        for module in self._teacher_modules:
            module.reshard()
            forget_forward_order(module)


def parallelize(
    student: Network, teacher: Network, dist_ctx: DistContext, strategy: str, dtype: torch.dtype, clock: StepClock
) -> StudentTeacher:
    if dist_ctx.size == 1:
        return StudentTeacher(student, teacher, dist_ctx)
    clock.watch_backward(student.backbone.patch_embed)
    if strategy == "ddp":
        return DDPStudentTeacher(student, teacher, dist_ctx)
    return FSDPStudentTeacher(student, teacher, dist_ctx, dtype, strategy == "fsdp_full", clock)


def to_local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def full_tensor(part: Tensor, like: Tensor) -> Tensor:
    """All ranks' `part`s together, given that they are split as `like` is."""
    if not isinstance(like, DTensor):
        return part.detach()
    split = DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
    return split.full_tensor()


def shard_like(tensor: Tensor, like: Tensor) -> Tensor:
    """The inverse of `full_tensor`."""
    if not isinstance(like, DTensor):
        return tensor
    rows, rank = -(-len(tensor) // like.device_mesh.size()), like.device_mesh.get_local_rank()
    return tensor[rank * rows : (rank + 1) * rows]
