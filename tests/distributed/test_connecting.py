"""Joining a job: what is refused, what other libraries are told, and a backend that hangs."""

import concurrent.futures
import contextlib
import os
import threading

import pytest
import torch
import torch.distributed as dist
from forking import start_method
from helpers import free_port, request

import dinov2_win
from dinov2_win.commands import launching
from dinov2_win.config import build_config
from dinov2_win.config.schema import Data
from dinov2_win.distributed import connect, rendezvous
from dinov2_win.distributed.backend import process_group
from dinov2_win.distributed.placement import Connection, Placement, TcpAddress
from dinov2_win.errors import UserError
from dinov2_win.system import logs, waiting

VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
IN_A_JOB = "--nnodes 1 --node-rank 0 --dist-url 127.0.0.1:29500"
SLURM_FLAGS = "--ngpus 2 --mem 20G --timeout 20 --partition gpu --use-volta32 --comment x --exclude n1"


@pytest.fixture(autouse=True)
def no_stop_requested():
    waiting.stop_requested.clear()


def launch_options(words):
    return request("train", "--device", "cpu", *words.split()).launch_options(build_config())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--nodes 4", "--nodes describes a Slurm job, so it needs --slurm. Without Slurm, --nnodes"),
        (f"--nodes 4 {IN_A_JOB}", "--nodes .* needs --slurm"),
        ("--slurm --nnodes 4", "Give the number of nodes as --nodes"),
        ("--slurm --mem lots", "such as 200G"),
        ("--dist-url 127.0.0.1:29500", "--dist-url needs --nnodes"),
        ("--node-rank 0 --dist-url 127.0.0.1:29500", "--dist-url needs --nnodes"),
        ("--node-rank 1 --dist-url 127.0.0.1:29500", "--node-rank needs --nnodes"),
        ("--nnodes 2 --node-rank 2 --dist-url 127.0.0.1:29500", "2 is too high for --nnodes 2"),
        ("--nnodes 2 --node-rank -1 --dist-url 127.0.0.1:29500", "--node-rank.* expected a whole number, 0 or more"),
        ("--nnodes 2 --node-rank 1", "needs the same --dist-url"),
    ],
)
def test_options_for_another_job_than_would_run_are_refused(words, message):
    with pytest.raises(UserError, match=message):
        launch_options(words)


@pytest.mark.parametrize(
    "words",
    ["--ngpus 2", "--mem 20G", "--timeout 20", "--partition gpu", "--use-volta32", "--comment x"],
)
def test_slurm_options_without_slurm_get_a_warning(words, printed):
    assert launch_options(words).nodes == 1
    assert f"{words.split()[0]} has no effect without --slurm" in printed()


def test_exclude_filters_files_without_slurm_and_so_gets_no_warning(printed):
    launch_options("--exclude blurred")
    assert "no effect" not in printed()


@pytest.mark.parametrize(
    ("excluded", "machines"), [([], None), (["*.png", "red"], None), (["n1", "*.png", "n[2-4]"], "n1,n[2-4]")]
)
def test_slurm_avoids_the_excluded_names_that_match_no_file(excluded, machines, photos, monkeypatch, tmp_path):
    requests = []
    monkeypatch.setattr(launching.slurm, "submit", lambda name, words, request, folder: requests.append(request))
    words = ["--slurm", *(f"--exclude={value}" for value in excluded)]
    request("train", *words).submit(tmp_path, [str(photos)], Data())
    assert [request.exclude for request in requests] == [machines]


def test_submitting_refuses_them_too(tmp_path):
    words = "knn --weights w --train-data a --val-data b --output-dir out --slurm --nnodes 2".split()  # noqa: SIM905
    with pytest.raises(UserError, match="as --nodes"):
        request("evaluate", *words).submit(tmp_path, [], Data())


@pytest.mark.parametrize(
    ("words", "nodes"),
    [
        ("--nodes 1 --ngpus 8 --node-rank 0", 1),
        ("--dist-url env://", 1),
        (f"--slurm --nodes 4 {SLURM_FLAGS}", 1),
        (f"{SLURM_FLAGS} {IN_A_JOB}", 1),
        (f"--nodes 4 {SLURM_FLAGS} --nnodes 4 --node-rank 3 --dist-url 127.0.0.1:29500", 4),
    ],
)
def test_idle_options_and_those_of_a_submitted_job_are_taken(words, nodes):
    assert launch_options(words).nodes == nodes


@pytest.mark.parametrize(("rank", "size"), [(1, 1), (-1, 2), (0, 0), (5, 2)])
def test_a_rank_outside_the_job_is_refused(rank, size, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=f"rank={rank} and world_size={size}"):
        dinov2_win.init_distributed(rank, size, url=str(tmp_path))
    for name, value in {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(UserError, match=f"RANK={rank} and WORLD_SIZE={size}"):
        dinov2_win.init_distributed()


def errors_of(*calls):
    """Run the functions side by side, as nodes would, and return what each raised."""
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        attempts = [pool.submit(call) for call in calls]
        return [attempt.exception() for attempt in attempts]


@pytest.mark.windows
def test_nodes_with_different_backends_are_all_refused():
    address = TcpAddress("127.0.0.1", free_port())

    def join(node, backend):
        connect.connect(Placement(address, node=node, nodes=2), Connection("cpu", backend, timeout=60))

    for error in errors_of(lambda: join(0, "auto"), lambda: join(1, "gloo")):
        assert isinstance(error, UserError)
        assert "different backends: auto on rank 0, gloo on rank 1" in str(error)


def test_nodes_that_expect_different_sizes_are_all_refused():
    address = TcpAddress("127.0.0.1", free_port())

    def join(node, nodes):
        rendezvous.rendezvous(Placement(address, node=node, nodes=nodes), timeout=60)

    for error in errors_of(lambda: join(0, nodes=3), lambda: join(1, nodes=2)):
        assert isinstance(error, UserError)
        assert "3 for number 0 and 2 for number 1" in str(error)


def test_one_of_two_nodes_with_the_same_number_is_refused():
    address = TcpAddress("127.0.0.1", free_port())
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(rendezvous.rendezvous, Placement(address, node, 3), 60) for node in (0, 1, 1)]
        refused = next(concurrent.futures.as_completed(attempts))
        assert "Another process has joined as number 1" in str(refused.exception())
        attempts.remove(refused)
        attempts.append(pool.submit(rendezvous.rendezvous, Placement(address, 2, 3), 60))
        assert [attempt.result()[1:] for attempt in attempts] == [(0, 3), (1, 3), (2, 3)]


class HangingGroup(process_group.HostProcessGroup):
    """Stands for NCCL on a board with broken peer copies, where only an abort ends the first all-reduce."""

    aborted = threading.Event()

    def allreduce(self, tensors, opts=None):
        self.aborted.wait()
        raise RuntimeError("aborted")

    def abort(self):
        self.aborted.set()


def script(rank, port, folder):
    check_torchrun_variables(rank, port, folder)
    with open(f"output{rank}", "w") as output, contextlib.redirect_stdout(output):
        check_fallback_from_hanging_nccl(rank, folder)


def check_torchrun_variables(rank, port, folder):
    for url, expected_port in [(f"127.0.0.1:{port}", port), (folder, 29500)]:
        for name in VARIABLES:
            os.environ[name] = "stale"
        dinov2_win.init_distributed(rank, 2, url=url)
        expected = [rank, rank, 2, 2, "127.0.0.1", expected_port]
        assert [os.environ[name] for name in VARIABLES] == list(map(str, expected))
        dist.barrier()
        dist.destroy_process_group()


def check_fallback_from_hanging_nccl(rank, folder):
    dist.Backend.register_backend("hanging", lambda *args: HangingGroup("hanging", *args), devices=["cpu", "cuda"])
    process_group.NAMES["nccl"] = "hanging"
    connect._check_available = lambda *_: None
    connect._new_group = lambda *_: dist.group.WORLD  # so that a CPU tensor hangs too
    connect.NCCL_TEST_SECONDS = 1
    logs.start_logging()
    device = dinov2_win.init_distributed(rank, 2, url=os.path.join(folder, "again"))
    assert HangingGroup.aborted.is_set()
    assert dist.get_backend() == process_group.NAMES["shm"]

    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    assert total.item() == 2
    dist.destroy_process_group()


@pytest.mark.windows
def test_a_script_gets_torchruns_variables_and_shm_when_nccl_hangs(tmp_path):
    torch.multiprocessing.start_processes(script, (free_port(), str(tmp_path)), nprocs=2, start_method=start_method())
    output = (tmp_path / "output0").read_text()
    assert "Backend: shm (nccl: its first all-reduce did not finish within 1 s)" in output
