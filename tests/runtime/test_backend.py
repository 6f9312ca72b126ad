import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from helpers import on_ranks
from torch import nn

from dinov2_win.runtime import backend, shm
from dinov2_win.runtime.signals import PeerError

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8)


def values(rank, shape, dtype=torch.float32, device="cpu"):
    """Small integers, whose sums are exact in every dtype."""
    return torch.randint(1, 5, shape, generator=torch.Generator().manual_seed(rank)).to(device, dtype)


def check_reductions(group, device):
    rank, size = group.rank(), group.size()
    several_slots = shm.SLOT_BYTES[device.type] * (shm.DEPTH + 1) // 4 + 7
    for shape, dtype in [((), torch.float32), ((0,), torch.float32), ((several_slots,), torch.float32)] + [
        ((4099,), dtype) for dtype in DTYPES
    ]:
        everyone = torch.stack([values(r, shape, dtype, device) for r in range(size)])
        x = everyone[rank].clone()
        dist.all_reduce(x, group=group)
        assert torch.equal(x, everyone.sum(0).to(dtype)), (shape, dtype)

    everyone = torch.stack([values(r, (size, 6), device=device) for r in range(size)])
    ops = dist.ReduceOp
    for op, expected in [
        (ops.AVG, everyone.mean(0)),
        (ops.MAX, everyone.amax(0)),
        (ops.MIN, everyone.amin(0)),
        (ops.PRODUCT, everyone.prod(0)),
        (dist._make_nccl_premul_sum(0.5), everyone.sum(0) / 2),
    ]:
        strided = everyone[rank].clone().T
        dist.all_reduce(strided, op, group)
        torch.testing.assert_close(strided.T, expected)
        out, source = torch.empty(6, device=device), everyone[rank].clone()
        dist.reduce_scatter_tensor(out, source, op, group)
        torch.testing.assert_close(out, expected[rank])
        assert torch.equal(source, everyone[rank])

    uneven = [values(rank, (r + 1,), device=device) for r in range(size)]
    out = torch.empty(rank + 1, device=device)
    dist.reduce_scatter(out, uneven, group=group)
    assert torch.equal(out, sum(values(r, (rank + 1,), device=device) for r in range(size)))

    x = everyone[rank].clone()
    dist.reduce(x, group_dst=size - 1, group=group)
    assert torch.equal(x, everyone.sum(0) if rank == size - 1 else everyone[rank])

    flags = torch.tensor([rank == 0, False, True], device=device)
    dist.all_reduce(flags, group=group)
    assert flags.tolist() == [True, False, True]


def check_movement(group, device):
    rank, size = group.rank(), group.size()
    for shape in [(), (3, 2), (shm.SLOT_BYTES[device.type] // 2 + 1,)]:
        everyone = torch.stack([values(r, shape, torch.bfloat16, device) for r in range(size)])
        for out in (torch.empty_like(everyone), torch.empty_like(everyone).flatten()):
            dist.all_gather_into_tensor(out, everyone[rank], group)
            assert torch.equal(out.view_as(everyone), everyone)
        for root in range(size):
            x = everyone[rank].clone()
            dist.broadcast(x, group_src=root, group=group)
            assert torch.equal(x, everyone[root])

    parts = [torch.empty(r + 1, device=device) for r in range(size)]
    dist.all_gather(parts, values(rank, (rank + 1,), device=device), group)
    assert all(torch.equal(part, values(r, (r + 1,), device=device)) for r, part in enumerate(parts))

    table = torch.arange(size * size * 2.0, device=device).view(size, size, 2)
    out = torch.empty_like(table[0])
    dist.all_to_all_single(out, table[rank], group=group)
    assert torch.equal(out, table[:, rank])
    dist.scatter(out, list(table) if rank == 1 else None, group_src=1, group=group)
    assert torch.equal(out, table[rank])
    gathered = torch.zeros_like(table)
    dist.gather(table[rank], list(gathered) if rank == 1 else None, group_dst=1, group=group)
    assert rank != 1 or torch.equal(gathered, table)

    receipt = dist.irecv(out, group_src=(rank - 1) % size, group=group)
    dist.send(table[rank], group_dst=(rank + 1) % size, group=group)
    receipt.wait()
    assert torch.equal(out, table[rank - 1])

    names = [None] * size
    dist.all_gather_object(names, f"rank {rank}", group)
    assert names == [f"rank {r}" for r in range(size)]
    with pytest.raises(ValueError, match="is not"):
        dist.all_gather_into_tensor(torch.empty(size + 1, device=device), torch.empty(1, device=device), group)


def check_async(world, folder):
    x, y = (torch.ones(50_000, device=world.device) for _ in range(2))
    returned = folder / "returned"
    while world.rank and not returned.exists():  # the others join only once rank 0's calls have returned
        time.sleep(0.01)
    works = [dist.all_reduce(x, async_op=True), dist.all_reduce(x, async_op=True)]
    if world.first:
        assert not works[0].is_completed()
        returned.touch()
    dist.all_reduce(y)
    assert works[0].wait()
    assert torch.equal(works[1].get_future().wait()[0], y * world.size)
    dist.barrier(async_op=True).wait()
    dist.group.WORLD.monitored_barrier(timedelta(seconds=60))


def check_training(world, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(7, 11), nn.Tanh(), nn.Linear(11, 5)).to(world.device)

    inputs = torch.stack([values(r, (4, 7), device=world.device) for r in range(world.size)])
    single, replicated, sharded = network(), nn.parallel.DistributedDataParallel(network()), network()
    fully_shard(sharded, mesh=init_device_mesh(world.device.type, (world.size,)))
    for _ in range(2):
        single(inputs).square().mean().backward()
        for model in (replicated, sharded):
            model(inputs[world.rank]).square().mean().backward()
    for expected, ddp, fsdp in zip(single.parameters(), replicated.parameters(), sharded.parameters()):
        torch.testing.assert_close(ddp.grad, expected.grad)
        torch.testing.assert_close(fsdp.grad.full_tensor(), expected.grad)
    dcp.async_save(sharded.state_dict(), checkpoint_id=folder / "saved").result()
    assert (folder / "saved" / ".metadata").exists()


def everything(world, folder):
    groups = [dist.group.WORLD]
    if world.size > 2:
        groups.append(dist.new_group([0, 2]))
        backend.site.machine = f"machine {world.rank % 2}"  # unequal and interleaved
        groups.append(dist.new_group())
    for group in groups:
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            check_reductions(group, world.device)
            check_movement(group, world.device)
    check_async(world, folder)
    check_training(world, folder)
    return world.backend


@pytest.mark.parametrize(
    ("name", "ranks"),
    [pytest.param("shm", 2, marks=pytest.mark.windows), ("shm", 3), pytest.param("gloo", 2, marks=pytest.mark.windows)],
)
def test_collectives_ddp_and_fsdp(name, ranks, tmp_path):
    assert on_ranks(everything, ranks, tmp_path, backend=name) == [name] * ranks


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "on_stream"), [("shm", False), ("shm", True), ("gloo", False)])
@pytest.mark.parametrize("ranks", [2, 3])
def test_collectives_ddp_and_fsdp_on_cuda(name, on_stream, ranks, tmp_path):
    found = on_ranks(everything, ranks, tmp_path, device="cuda", backend=name, stream_signals=on_stream)
    assert found == [name] * ranks


def late_and_dead_peers(world):
    impatient = dist.new_group(timeout=timedelta(seconds=3))
    if world.rank == 0:
        with pytest.raises(PeerError, match="Rank 1 did not join a collective within 3 s"):
            dist.all_reduce(torch.ones(1), group=impatient, async_op=True).wait()
    world.barrier()
    dist.group.WORLD.monitored_barrier(timedelta(seconds=60))  # over Gloo, so that the segment is idle

    transport = dist.group.WORLD._transports["cpu"]
    transport._round = 2**32 - 3  # counters are about to wrap
    for kind in range(2):
        transport._signals.post(kind, transport._round)
    dist.group.WORLD.monitored_barrier(timedelta(seconds=60))
    return [world.sum(torch.tensor(float(turn))).item() for turn in range(8)]


def test_a_late_peer_is_named_and_counters_wrap():
    assert on_ranks(late_and_dead_peers, 2) == [[2.0 * turn for turn in range(8)]] * 2


def survivor(rank, url, results):
    import dinov2_win

    if rank == 1 and url.endswith("short"):
        shm.SLOT_BYTES["cpu"] = 1 << 45
    dinov2_win.init_distributed(rank, 2, url=url)
    results.put(dist.get_backend())
    dist.barrier()
    if rank == 0:
        with pytest.raises(PeerError) as failure:
            dist.all_reduce(torch.ones(1))
        results.put(str(failure.value))
    results.close()
    results.join_thread()
    os._exit(0)


@pytest.mark.parametrize(
    ("name", "expected", "message"), [("ample", "shm", "Rank 1 (process"), ("short", "gloo", "Lost contact")]
)
def test_a_dead_peer_is_noticed_and_lack_of_shared_memory_falls_back(name, expected, message, tmp_path):
    results = torch.multiprocessing.get_context("spawn").Queue()
    torch.multiprocessing.spawn(survivor, (str(tmp_path / name), results), nprocs=2)
    assert [results.get(timeout=5), results.get(timeout=5)] == [backend.NAMES[expected]] * 2
    assert message in results.get(timeout=5)
