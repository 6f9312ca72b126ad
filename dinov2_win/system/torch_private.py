"""Every private torch name that the project uses, so that an upgrade has one place to break."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree

# Where torch calls a process group by another name than ours. 2.14 renamed several methods: both sets are served.
METHOD_ALIASES = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
    "gather_into_tensor": "gather_single",
}


all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed too
foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
fused_adamw_ = torch._fused_adamw_
tree_leaves = _pytree.tree_leaves
weight_norm = torch._weight_norm
log_softmax_backward = torch._log_softmax_backward_data
efficient_attention_forward = torch.ops.aten._efficient_attention_forward.default
efficient_attention_backward = torch.ops.aten._efficient_attention_backward.default


@torch.no_grad()
def foreach_lerp_(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    """Move each tensor the fraction `weight` of the way to its end, in place and in few kernels."""
    torch._foreach_lerp_(tensors, ends, weight)


def local_tensor(dtensor: Any) -> torch.Tensor:
    """Return what `to_local` does without gradients. A step asks a thousand times, for which that is too slow."""
    return dtensor._local_tensor


def compile_function(function: Any) -> Any:
    """Compile a function, with any backward pass compiled at the first forward call."""
    import torch._dynamo
    import torch._functorch.config

    # Under DDP, Dynamo would look for bucket boundaries at which to cut the graph.
    torch._dynamo.config.optimize_ddp = False
    # Compiling the backward pass inside autograd could fail where nothing can be undone.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    # One function applies every augmentation, to crops of each size.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(function, dynamic=False)


def allow_any_length(tensor: torch.Tensor) -> None:
    """Have the next function that is compiled for `tensor` serve for any size of its first dimension."""
    import torch._dynamo

    if tensor.ndim:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)


def forget_forward_order(module: Any) -> None:
    """Clear FSDP's record of forward passes, which only a backward pass would clear. A teacher has none."""
    state = module._get_fsdp_state()
    state._comm_ctx.post_forward_order.clear()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]  # Older releases have one.
    for group in groups:
        if group is not None:
            group._post_forward_indices.clear()


def create_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta, address: str) -> Any:
    """Create a Gloo group that listens on `address`, and not on whatever the host name resolves to."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = timeout
    return gloo(store, rank, size, options)


def default_store() -> dist.Store:
    """Return the store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def premultiplier(op: dist.ReduceOp) -> Any:
    """Return the factor of a PREMUL_SUM."""
    state: Any = op.__getstate__()
    return state[1]


def abort_process_groups() -> None:
    """Like `destroy_process_group`, but this cancels NCCL's pending work instead of waiting for it."""
    dist.distributed_c10d._abort_process_group()


class ForwardedWork(dist.Work):
    """Wraps a receive, whose sender `dist.recv` asks for when it takes a message from any rank."""

    def __init__(self, inner: dist.Work) -> None:
        super().__init__()
        self.inner = inner

    def _source_rank(self) -> int:
        return self.inner._source_rank()


class NamedGroup(dist.ProcessGroup):
    """A base class with what torch expects of a process group besides collectives: names and a CPU backend."""

    def __init__(self, rank: int, size: int, backend_name: str, gloo: Any) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._backend_name = backend_name
        self._name = ""
        # For the CPU alone. Object collectives, `monitored_barrier` and `async_save` look for such a backend.
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
        self._set_default_backend(dist.ProcessGroup.BackendType.GLOO)

    def __init_subclass__(cls) -> None:
        for alias, name in METHOD_ALIASES.items():
            setattr(cls, alias, getattr(cls, name))

    def getBackendName(self) -> str:
        return self._backend_name

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    _set_group_name = setGroupName
    group_name = property(getGroupName)

    def _set_group_desc(self, description: str) -> None:
        self._description = description
