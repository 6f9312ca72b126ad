"""The backend's collectives, on every transport, against known answers and against plain Gloo.

Starting ranks takes seconds, so one launch runs many checks and returns its findings, which the tests then share.
"""

import dataclasses
import functools
import os
from datetime import timedelta
from unittest import mock

import backend_cases
import numpy as np
import pytest
import torch
import torch.distributed as dist
from forking import start_method
from helpers import on_ranks
from torch import nn

from dinov2_win.distributed import connect
from dinov2_win.distributed.backend import process_group, shm
from dinov2_win.distributed.backend.shm_sync import READ, WRITTEN, HostSignals, StreamSignals
from dinov2_win.distributed.backend.wire import Wire
from dinov2_win.errors import PeerError, RunError
from dinov2_win.system import waiting

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8)
NEED_THE_SIMULATOR = ("unpinned", "unpinned description", "host waits")


def values(rank, shape, dtype=torch.float32, device="cpu"):
    """Return this rank's small random integers, whose sums are exact in every dtype."""
    return torch.randint(1, 5, shape, generator=torch.Generator().manual_seed(rank)).to(device, dtype)


def check_reductions(group, device):
    rank = group.rank()
    size = group.size()
    more_than_the_ring = shm.SLOT_BYTES[device.type] * (shm.DEPTH + 1) // torch.float32.itemsize + 7
    cases = [(shape, torch.float32) for shape in [(), (0,), (more_than_the_ring,)]]
    cases += [((4099,), dtype) for dtype in DTYPES]
    for shape, dtype in cases:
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
        (ops.PRODUCT, everyone.cpu().prod(0).to(device)),  # on a card, `prod` compiles a kernel
        (dist._make_nccl_premul_sum(0.5), everyone.sum(0) / 2),
    ]:
        strided = everyone[rank].clone().T
        dist.all_reduce(strided, op, group)
        torch.testing.assert_close(strided.T, expected)
        out = torch.empty(6, device=device)
        source = everyone[rank].clone()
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


def check_sums_on_a_wire(group, device):
    """Each rank's value is exact in fp16. The sum of two is past its range, and among three the large ones cancel."""
    rank = group.rank()
    size = group.size()
    large = [40_000, 40_000, -40_000][:size]
    for shard_length in (1, shm.SLOT_BYTES[device.type] * (shm.DEPTH + 1) // 2 // size + 7):
        everyone = torch.stack([values(r, (size * shard_length,), device=device) for r in range(size)])
        everyone[:, 0] = torch.tensor(large)
        expected = everyone.sum(0)

        shard = torch.empty(shard_length, device=device)
        group.sum_gradients(shard, everyone[rank].clone(), Wire(torch.float16)).wait()
        assert torch.equal(shard, expected.view(size, -1)[rank])

        whole = everyone[rank].clone()
        group.sum_gradients(whole, whole, Wire(torch.float16)).wait()
        assert torch.equal(whole[1:], expected[1:])

    # What fp16 rounds away is lost on every rank alike, or their weights would drift apart.
    whole = torch.rand(5001, generator=torch.Generator().manual_seed(rank)).to(device)
    exact = whole.clone()
    dist.all_reduce(exact, group=group)
    group.sum_gradients(whole, whole, Wire(torch.float16)).wait()
    torch.testing.assert_close(whole, exact, atol=2e-3, rtol=0)
    of_first_rank = whole.clone()
    dist.broadcast(of_first_rank, group_src=0, group=group)
    assert torch.equal(whole, of_first_rank)


def check_movement(group, device):
    rank = group.rank()
    size = group.size()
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
    if rank == 1:
        assert torch.equal(gathered, table)

    receipt = dist.irecv(out, group_src=(rank - 1) % size, group=group)
    dist.send(table[rank], group_dst=(rank + 1) % size, group=group)
    receipt.wait()
    assert torch.equal(out, table[rank - 1])

    names = [None] * size
    dist.all_gather_object(names, f"rank {rank}", group)
    assert names == [f"rank {r}" for r in range(size)]
    with pytest.raises(ValueError, match="is not"):
        dist.all_gather_into_tensor(torch.empty(size + 1, device=device), torch.empty(1, device=device), group)


def check_async(group, device):
    x = torch.ones(50_000, device=device)
    y = torch.ones(50_000, device=device)
    with backend_cases.others_held_back(group):
        works = [dist.all_reduce(x, group=group, async_op=True) for _ in range(2)]
        if group.rank() == 0:
            assert not works[0].is_completed()
    dist.all_reduce(y, group=group)
    assert works[0].wait()
    assert torch.equal(works[1].get_future().wait()[0], y * group.size())
    dist.barrier(group, async_op=True).wait()
    group.monitored_barrier(timedelta(seconds=60))


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 11), nn.Tanh(), nn.Linear(11, 5)).to(device)


def sharded_network(group, device):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(network(device), mesh=dist.DeviceMesh.from_group(group, device.type))


def check_training(group, device):
    inputs = torch.stack([values(r, (4, 7), device=device) for r in range(group.size())])
    single = network(device)
    sharded = sharded_network(group, device)
    replicated = nn.parallel.DistributedDataParallel(network(device), process_group=group)
    for _ in range(2):
        single(inputs).square().mean().backward()
        for model in (replicated, sharded):
            model(inputs[group.rank()]).square().mean().backward()
    for expected, ddp, fsdp in zip(single.parameters(), replicated.parameters(), sharded.parameters()):
        torch.testing.assert_close(ddp.grad, expected.grad)
        torch.testing.assert_close(fsdp.grad.full_tensor(), expected.grad)


def check_async_save(device, folder):
    """Torch's saving thread opens a context on card 0. The simulator allows that from here on, so this comes last."""
    import torch.distributed.checkpoint as dcp

    state = sharded_network(dist.group.WORLD, device).state_dict()
    os.environ["CARDSIM_MANY_CONTEXTS"] = "1"
    dcp.async_save(state, checkpoint_id=folder / "saved").result()
    assert (folder / "saved" / ".metadata").exists()


def exercise(group, device):
    """Check what has a known answer, and return what the tests compare between ranks or with plain Gloo."""
    for check in (check_reductions, check_sums_on_a_wire, check_movement, check_async, check_training):
        check(group, device)
        waiting.heartbeat()  # the launcher's time limit is for each check, not for all together
    findings = {case.__name__: backend_cases.outcome(case, group, device) for case in backend_cases.AS_ON_GLOO}
    findings["mismatches"] = backend_cases.mismatches(group, device)
    findings["buckets"] = backend_cases.power_sgd_in_buckets(group, device).tolist()
    return findings


def oracle():
    """Return the outcome of each case on plain Gloo."""
    group = backend_cases.plain_gloo()
    return {case.__name__: backend_cases.outcome(case, group, "cpu") for case in backend_cases.AS_ON_GLOO}


def signals_of(group):
    return type(group._transports["cuda"]._signals)


def on_two_ranks(dist_ctx, folder):
    """Exercise the default group, which has host signals, and a new group for each other transport."""
    findings = {"plain": oracle(), "shm": exercise(dist.group.WORLD, dist_ctx.device)}
    findings["description"] = connect.tested_backend(dist_ctx)
    shm.SLOT_BYTES["cuda"] = 1 << 20  # the default group has shown that full-size slots work
    findings["gloo"] = exercise(dist.new_group(backend=process_group.NAMES["gloo"]), dist_ctx.device)
    if dist_ctx.device.type == "cuda":
        assert signals_of(dist.group.WORLD) is HostSignals
        process_group.host_info.stream_signals = True
        group = dist.new_group()
        findings["stream signals"] = exercise(group, dist_ctx.device)
        assert signals_of(group) is StreamSignals
    if "CARDSIM_CARDS" in os.environ and dist_ctx.device.type == "cuda":
        findings |= without_page_locking(dist_ctx)
        findings["host waits"] = host_waits(group, dist_ctx.device)
    check_async_save(dist_ctx.device, folder)
    return findings


def without_page_locking(dist_ctx):
    """Exercise a group that asks for stream signals, and in which page-locking fails on the last rank alone."""
    unpinned = dataclasses.replace(dist_ctx, device_group=dist.new_group())
    failure = {"CARDSIM_FAIL_HOST_REGISTER": "1"} if dist_ctx.rank == dist_ctx.size - 1 else {}
    with mock.patch.dict(os.environ, failure), mock.patch.object(shm.log, "warning") as warning:
        description = connect.tested_backend(unpinned)
    assert signals_of(unpinned.device_group) is HostSignals
    assert "unpinned" in warning.call_args.args[0]
    return {"unpinned": exercise(unpinned.device_group, dist_ctx.device), "unpinned description": description}


def host_waits(group, device):
    """Return how often three collectives make the host wait for the simulated card."""
    import cardsim

    x = torch.ones(8, device=device)
    gathered = torch.empty(8 * group.size(), device=device)
    torch.cuda.synchronize()
    before = cardsim.counters().host_waits
    dist.all_reduce(x, group=group)
    dist.all_gather_into_tensor(gathered, x, group)
    dist.reduce_scatter_tensor(x, gathered, group=group)
    return cardsim.counters().host_waits - before


def on_three_ranks(dist_ctx):
    """Exercise the default group, a subgroup, and a group that spans two pretended machines."""
    shm.SLOT_BYTES["cuda"] = 1 << 20
    findings = {"plain": oracle(), "shm": exercise(dist.group.WORLD, dist_ctx.device)}
    pair = dist.new_group([0, 2])
    if pair != dist.GroupMember.NON_GROUP_MEMBER:
        check_reductions(pair, dist_ctx.device)
        check_movement(pair, dist_ctx.device)
    process_group.host_info.machine = f"machine {dist_ctx.rank % 2}"  # unequal and interleaved
    findings["two levels"] = exercise(dist.new_group(), dist_ctx.device)
    return findings


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Return a function for each rank's findings. Tests with the same device and ranks share one launch."""

    @functools.cache
    def launched(device, ranks):
        try:
            if ranks == 3:
                return on_ranks(on_three_ranks, 3, device=device, backend="shm", stream_signals=True)
            folder = tmp_path_factory.mktemp("backend")
            return on_ranks(on_two_ranks, 2, folder, device=device, backend="shm", stream_signals=False)
        except RunError as error:
            return error  # kept, or every test would launch again

    def findings(device, ranks, key):
        outcome = launched(device, ranks)
        if isinstance(outcome, RunError):
            raise outcome
        if key in NEED_THE_SIMULATOR and "CARDSIM_CARDS" not in os.environ:
            pytest.skip("needs simulated cards")
        return [rank[key] for rank in outcome]

    return findings


every_transport = pytest.mark.parametrize(
    ("device", "ranks", "transport"),
    [
        *(pytest.param("cpu", 2, name, marks=pytest.mark.windows) for name in ("shm", "gloo")),
        *(pytest.param("cpu", 3, name) for name in ("shm", "two levels")),
        *(
            pytest.param("cuda", 2, name, marks=pytest.mark.cuda)
            for name in ("shm", "gloo", "stream signals", "unpinned")
        ),
        *(pytest.param("cuda", 3, name, marks=pytest.mark.cuda) for name in ("shm", "two levels")),
    ],
)


@every_transport
def test_results_match_known_answers_and_plain_gloo(results, device, ranks, transport):
    actual_by_rank = results(device, ranks, transport)
    expected_by_rank = results(device, ranks, "plain")
    for actual, expected in zip(actual_by_rank, expected_by_rank, strict=True):
        for case in expected:
            for value, expected_value in zip(actual[case], expected[case], strict=True):
                np.testing.assert_allclose(value, expected_value, rtol=1e-4, atol=1e-4, err_msg=case)


@every_transport
def test_mismatched_calls_raise_on_every_rank(results, device, ranks, transport):
    first, *others = (rank["mismatches"] for rank in results(device, ranks, transport))
    assert [name for name, error in first.items() if not error] == []
    assert others == [first] * (ranks - 1)
    assert f"ranks [{ranks - 1}] called all_reduce (SUM) of 5 x torch.float32" in first["size"]
    assert f"rank {ranks - 1} sends 5 elements to rank 0, which expects 4" in first["gather"]


@every_transport
def test_callbacks_of_several_buckets_keep_the_ranks_in_step(results, device, ranks, transport):
    first, *others = (rank["buckets"] for rank in results(device, ranks, transport))
    assert others == [first] * (ranks - 1)


@pytest.mark.cuda
def test_the_description_says_whether_memory_is_unpinned(results):
    assert results("cuda", 2, "description") == ["shm"] * 2
    assert all(text.startswith("shm, unpinned") for text in results("cuda", 2, "unpinned description"))


@pytest.mark.cuda
def test_with_stream_signals_the_host_never_waits_for_the_card(results):
    assert results("cuda", 2, "host waits") == [0, 0]


def time_out_then_wrap_counters(dist_ctx):
    impatient = dist.new_group(timeout=timedelta(seconds=3))
    if dist_ctx.rank == 0:
        with pytest.raises(PeerError, match="Rank 1 did not join a collective within 3 s"):
            dist.all_reduce(torch.ones(1), group=impatient, async_op=True).wait()
    dist_ctx.barrier()
    dist.group.WORLD.monitored_barrier(timedelta(seconds=60))  # over Gloo, so that the segment is idle

    transport = dist.group.WORLD._transports["cpu"]
    transport._round = 2**32 - 3  # counters are about to wrap
    for kind in (WRITTEN, READ):
        transport._signals.post(kind, transport._round)
    dist.group.WORLD.monitored_barrier(timedelta(seconds=60))
    return [dist_ctx.all_reduce(torch.tensor(float(turn))).item() for turn in range(8)]


def test_a_late_peer_is_named_and_counters_wrap():
    assert on_ranks(time_out_then_wrap_counters, 2) == [[2.0 * turn for turn in range(8)]] * 2


def survivor(rank, url, results):
    """Report the backend. Then rank 1 leaves, and rank 0 reports the error of its next collective."""
    import dinov2_win

    if rank == 1 and url.endswith("short"):
        shm.SLOT_BYTES["cpu"] = 1 << 45  # more than any machine has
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
    results = torch.multiprocessing.get_context(start_method()).Queue()
    arguments = (str(tmp_path / name), results)
    torch.multiprocessing.start_processes(survivor, arguments, nprocs=2, start_method=start_method())
    assert [results.get(timeout=5), results.get(timeout=5)] == [process_group.NAMES[expected]] * 2
    assert message in results.get(timeout=5)
