"""Calls that other people's scripts make. Each takes a process group and a device."""

import contextlib
import math
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from dinov2_win.distributed.backend.call_check import MismatchError
from dinov2_win.system import torch_private


def plain_gloo():
    """Return the group to compare with: torch's own Gloo, on loopback."""
    dist.Backend.register_backend("plain", lambda *args: torch_private.create_gloo(*args, "127.0.0.1"), devices=["cpu"])
    return dist.new_group(backend="plain", timeout=timedelta(seconds=120))


def ramp(group, device, *shape):
    """Return 0, 1, 2, ... plus 100 times the rank, so that every element shows where it came from."""
    counting = torch.arange(math.prod(shape), dtype=torch.float32)
    return (counting + 100 * group.rank()).view(shape).to(device)


@contextlib.contextmanager
def others_held_back(group):
    """Let the other ranks enter the block only once the first has left it."""
    if group.rank() != 0:
        dist.recv(torch.zeros(1), group_src=0, group=group)
    yield
    if group.rank() == 0:
        for other in range(1, group.size()):
            dist.send(torch.zeros(1), group_dst=other, group=group)


def power_sgd_steps(group, device, error_feedback=True, **ddp_options):
    """Return DDP's gradients under the PowerSGD hook, which starts collectives from callbacks."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 16)).to(device)
    model = nn.parallel.DistributedDataParallel(network, process_group=group, **ddp_options)
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, use_error_feedback=error_feedback)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    torch.manual_seed(group.rank())
    # Wherever there is a card, the hook synchronizes the gradients' device, which fails for the CPU.
    with mock.patch("torch.cuda.is_available", return_value=torch.device(device).type == "cuda"):
        for _ in range(4):
            model.zero_grad()
            model(torch.randn(8, 24).to(device)).square().sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def power_sgd(group, device):
    return [power_sgd_steps(group, device)]


def power_sgd_in_buckets(group, device):
    # For error feedback, torch's hook reads a copy of the bucket on a callback's stream and frees it without
    # `record_stream`. That races with the next bucket's backward pass, whatever the backend.
    return power_sgd_steps(group, device, error_feedback=False, bucket_cap_mb=0.001)


def blocking_call_in_a_callback(group, device):
    def add_up_again(future):
        dist.all_reduce(future.value()[0], group=group)
        return future.value()[0]

    with others_held_back(group):  # so that the first rank's callback runs on the backend's thread
        chained = dist.all_reduce(ramp(group, device, 3), group=group, async_op=True).get_future().then(add_up_again)
    return [chained.wait()]


def callback_with_a_later_call_queued(group, device):
    first, second, third = (ramp(group, device, 3) * factor for factor in (1, 10, 100))
    started = []

    def start_third(_):
        started.append(dist.all_reduce(third, group=group, async_op=True))

    # The first rank attaches its callback before any collective has run, and the others after both have.
    with others_held_back(group):
        first_work = dist.all_reduce(first, group=group, async_op=True)
        second_work = dist.all_reduce(second, group=group, async_op=True)
        if group.rank() != 0:
            second_work.wait()
        chained = first_work.get_future().then(start_third)
    chained.wait()
    second_work.wait()
    started[0].wait()
    return [first, second, third]


def sparse_gradients(group, device):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Embedding(9, 3, sparse=True).to(device), process_group=group)
    model(torch.arange(group.rank() + 2, device=device)).square().sum().backward()
    gradient = model.module.weight.grad
    in_place = ramp(group, "cpu", 2, 2).to_sparse().to(device)
    dist.all_reduce(in_place, group=group)
    return [gradient.is_sparse, gradient.cpu().to_dense(), in_place.cpu().to_dense()]


def receiving(group, device):
    before = (group.rank() - 1) % group.size()
    after = (group.rank() + 1) % group.size()
    received, from_anyone = torch.zeros(2, 3, device=device)
    receipt = dist.irecv(received, group_src=before, group=group)
    completed_early = receipt.is_completed()
    dist.barrier(group)
    dist.send(ramp(group, device, 3), group_dst=after, group=group)
    receipt.wait(timedelta(seconds=60))
    sending = dist.isend(ramp(group, device, 3), group_dst=after, group=group, tag=1)
    sender = dist.recv(from_anyone, group=group, tag=1)
    sending.wait()
    return [completed_early, receipt.is_completed(), received, sender, from_anyone]


def waiting_with_a_limit(group, device):
    x = ramp(group, device, 3)
    timed_out = False
    with others_held_back(group):
        work = dist.all_reduce(x, group=group, async_op=True)
        if group.rank() == 0:
            try:
                work.wait(timedelta(milliseconds=50))
            except RuntimeError as error:
                timed_out = "timed out" in str(error)
            assert timed_out
    return [timed_out, work.wait(timedelta(seconds=60)), x]


def all_to_all_between_shapes(group, device):
    rows = 2 * group.size()
    flat = torch.zeros(2 * rows, device=device)
    table = torch.zeros(rows, 2, device=device)
    dist.all_to_all_single(flat, ramp(group, device, rows, 2), group=group)
    dist.all_to_all_single(table, ramp(group, device, 2 * rows), group=group)
    return [flat, table]


def one_strided_element(group, device):
    def column():
        return ramp(group, device, 1, 5)[:, 2]  # contiguous, with a stride of 5

    summed = column()
    broadcast = column()
    scattered = column()
    parts = [column() for _ in range(group.size())]
    collected = [column() for _ in range(group.size())]
    dist.all_reduce(summed, group=group)
    dist.broadcast(broadcast, group_src=1, group=group)
    dist.all_gather(parts, column(), group)
    dist.gather(column(), collected if group.rank() == 0 else None, group_dst=0, group=group)
    dist.scatter(scattered, parts if group.rank() == 0 else None, group_src=0, group=group)
    gathered = torch.zeros(group.size(), device=device)
    dist.all_gather_into_tensor(gathered, column(), group)
    return [summed, broadcast, scattered, gathered, *parts, *collected]


AS_ON_GLOO = [
    power_sgd,
    blocking_call_in_a_callback,
    callback_with_a_later_call_queued,
    sparse_gradients,
    receiving,
    waiting_with_a_limit,
    all_to_all_between_shapes,
    one_strided_element,
]


def outcome(case, group, device):
    """Return what `case` returns, as plain lists and numbers."""
    return [value.tolist() if torch.is_tensor(value) else value for value in case(group, device)]


def mismatches(group, device):
    """Return the error that this rank gets from each call in which the last rank differs from the others."""
    size = group.size()
    odd = group.rank() == size - 1
    extra = 1 if odd else 0

    def ones(count, dtype=torch.float32):
        return torch.ones(count, dtype=dtype, device=device)

    def parts(count):
        return [ones(count) for _ in range(size)]

    def all_reduce(x, op=dist.ReduceOp.SUM):
        dist.all_reduce(x, op, group)

    roots_parts = parts(4) if group.rank() == 0 else None
    calls = {
        "size": lambda: all_reduce(ones(4 + extra)),
        "empty": lambda: all_reduce(ones(0 if odd else 4)),
        "dtype": lambda: all_reduce(ones(4, torch.int32 if odd else torch.float32)),
        "operation": lambda: all_reduce(ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        "collective": lambda: dist.broadcast(ones(4), group_src=0, group=group) if odd else all_reduce(ones(4)),
        "barrier": lambda: dist.barrier(group) if odd else all_reduce(ones(1)),
        "reduce": lambda: dist.reduce(ones(4), group_dst=0, group=group) if odd else all_reduce(ones(4)),
        "root": lambda: dist.broadcast(ones(4), group_src=1 if odd else 0, group=group),
        "asynchronous": lambda: dist.all_reduce(ones(4 + extra), group=group, async_op=True).wait(),
        "all_gather": lambda: dist.all_gather(parts(4 + extra), ones(4 + extra), group),
        "own part": lambda: dist.all_gather(parts(4), ones(4 - extra), group),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(ones(4 * size), ones(4 + extra), group),
        "reduce_scatter": lambda: dist.reduce_scatter(ones(4 + extra), parts(4 + extra), group=group),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(
            ones(4 + extra), ones((4 + extra) * size), group=group
        ),
        "all_to_all": lambda: dist.all_to_all_single(ones(size), ones(size * (1 + extra)), group=group),
        "gather": lambda: dist.gather(ones(4 + extra), roots_parts, group_dst=0, group=group),
        "scatter": lambda: dist.scatter(ones(4 + extra), roots_parts, group_src=0, group=group),
    }
    errors = dict.fromkeys(calls)
    for name, call in calls.items():
        try:
            call()
        except MismatchError as error:
            errors[name] = str(error)

    total = ones(4)
    all_reduce(total)
    assert total.tolist() == [size] * 4, "the group must stay usable"
    return errors
