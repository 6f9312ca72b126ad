"""Several machines, and other launchers than ours."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch.distributed as dist
import torch.multiprocessing
from forking import start_method
from helpers import (
    background,
    command_in_background,
    command_line,
    command_on_ranks,
    free_port,
    losses,
    metrics,
    run,
    train_arguments,
    train_here,
    wait_until,
)

from dinov2_win import train
from dinov2_win.storage.checkpoints import newest

BATCH = "train.global_batch_size=12"
needs_namespaces = pytest.mark.skipif(not (shutil.which("ip") and os.geteuid() == 0), reason="needs root and iproute2")


def node(number, url, data, *arguments, folder="node"):
    """Return the command of one of two nodes, and its arguments."""
    where = ("--nnodes", 2, "--node-rank", number, "--dist-url", url)
    return ["train", *train_arguments(data, f"{folder}{number}", *where, *arguments)]


def text(name):
    return Path(name).read_text(errors="replace")


def test_unequal_nodes_wait_for_each_other_and_match_one_process(photos, finished_run):
    url = f"tcp://127.0.0.1:{free_port()}"
    with command_in_background(*node(0, url, photos, BATCH)) as first:
        wait_until(lambda: "Nodes joined: [0]. Waiting for: [1]" in text("output"))
        family = psutil.Process(first.pid).children(recursive=True)
        addresses = {connection.laddr.ip for member in family for connection in member.net_connections()}
        assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}

        command_on_ranks(
            *node(1, url, shutil.copytree(photos, "copy"), BATCH, "--nproc", 2, "--interface", "127.0.0.1")
        )
        assert first.wait(120) == 0
    np.testing.assert_allclose(losses("node0"), losses(finished_run), atol=2e-5)
    assert [path.name for path in Path("node1").iterdir()] == ["logs"]


@pytest.mark.parametrize(
    ("settings", "difference"),
    [((), "--data: 26 images"), (("optim.base_lr=0.5",), "optim.base_lr: 0.02 on rank 0, 0.5 on rank 1")],
    ids=["images", "settings"],
)
def test_nodes_that_differ_are_refused(settings, difference, photos, other_photos, tmp_path):
    url = (tmp_path / "meeting").as_uri()
    with command_in_background(*node(0, url, photos)) as first:
        output = command_on_ranks(*node(1, url, other_photos, *settings), status=2)
        assert first.wait(120) == 2
    for said in (output, text("output")):
        assert difference in said


@pytest.mark.slow
def test_only_the_first_node_needs_the_run_that_is_extended(finished_run):
    shutil.copytree(finished_run, "first/run")
    Path("second").mkdir()
    where = ("--nnodes", 2, "--dist-url", f"127.0.0.1:{free_port()}", "--node-rank")
    extend = command_line("train", "--extend", "run", "--steps", 1, "--device", "cpu", "evaluation.knn_every=0", *where)
    with background([*extend, "0"], "output", cwd="first") as first:
        assert "1 steps of 12 images" in run([*extend, "1"], cwd="second")
        assert first.wait(120) == 0
    assert len(metrics("first/run-extended")) == 1


def test_a_node_alone_gives_up_with_advice(photos):
    with command_in_background(*node(1, f"127.0.0.1:{free_port()}", photos, "parallel.timeout=3")) as alone:
        assert alone.wait(120) == 1
    output = text("output")
    assert "Waiting for node 0" in output
    assert "firewall" in output


def inside_a_group(rank, url, arguments):
    dist.init_process_group("gloo", url, rank=rank, world_size=2)
    assert train.main(arguments) == 0
    assert dist.is_initialized()
    dist.destroy_process_group()


def test_inside_a_process_group_that_exists(photos, finished_run, tmp_path):
    arguments = list(map(str, train_arguments(photos, "run", BATCH, "parallel.strategy=fsdp")))
    url = (tmp_path / "meeting").as_uri()
    torch.multiprocessing.start_processes(inside_a_group, (url, arguments), nprocs=2, start_method=start_method())
    np.testing.assert_allclose(losses("run"), losses(finished_run), atol=2e-5)


def inside_a_group_in_its_own_folder(rank, url, arguments):
    os.chdir(f"node{rank}")
    inside_a_group(rank, url, arguments)


def test_a_rank_without_the_extended_run_gets_its_settings_from_the_first(finished_run, tmp_path):
    shutil.copytree(finished_run, "node0/run")
    Path("node1").mkdir()
    arguments = ["--extend", "run", "--steps", "1", "--device", "cpu", "evaluation.knn_every=0"]
    job = ((tmp_path / "meeting").as_uri(), arguments)
    torch.multiprocessing.start_processes(inside_a_group_in_its_own_folder, job, nprocs=2, start_method=start_method())
    assert "1 steps of 12 images" in text("node1/run-extended/logs/log.txt.rank1")


class Hosts:
    """Two network namespaces, joined by one link."""

    def __init__(self, stack):
        self.stack = stack
        self.names = [f"dinov2-{os.getpid()}-{number}" for number in range(2)]
        for name in self.names:
            run(["ip", "netns", "add", name])
            stack.callback(run, ["ip", "netns", "delete", name])
        self.ip(0, f"link add wire type veth peer name wire netns {self.names[1]}")
        for number in range(2):
            for words in (f"address add 10.77.0.{number + 1}/24 dev wire", "link set wire up", "link set lo up"):
                self.ip(number, words)

    def ip(self, number, words):
        run(["ip", "-n", self.names[number], *words.split()])

    def start(self, photos, *arguments, folder="node"):
        """Start a node of two ranks on each host, and return their processes."""
        arguments = ("--nproc", 2, "train.global_batch_size=16", *arguments)
        processes = []
        for number, name in enumerate(self.names):
            own = command_line(*node(number, "10.77.0.1:29500", photos, *arguments, folder=folder))
            words = ["ip", "netns", "exec", name, *own]
            processes.append(self.stack.enter_context(background(words, f"output{number}")))
        return processes

    def bytes_on_the_link(self):
        counters = [f"/sys/class/net/wire/statistics/{way}_bytes" for way in ("rx", "tx")]
        return sum(map(int, subprocess.check_output(["ip", "netns", "exec", self.names[0], "cat", *counters]).split()))


@pytest.fixture
def hosts():
    with contextlib.ExitStack() as stack:
        yield Hosts(stack)


@pytest.mark.slow
@needs_namespaces
def test_two_hosts_survive_a_kill_and_a_cut_link(hosts, photos):
    settings = (
        "--steps",
        40,
        "train.checkpoint_every=4",
        "parallel.strategy=fsdp",
        "parallel.timeout=20",
        "optim.base_lr=0.002",
    )
    first, second = hosts.start(photos, *settings)
    wait_until(lambda: len(metrics("node0")) > 5)
    second.kill()
    assert first.wait(30) == 1
    assert "Lost contact" in text("output0")

    both = hosts.start(photos, *settings)
    wait_until(lambda: len(metrics("node0")) > 15)
    hosts.ip(1, "link set wire down")
    assert [process.wait(90) for process in both] == [1, 1]
    for output in (text("output0"), text("output1")):
        assert "network link" in output
        assert "Traceback" not in output

    hosts.ip(1, "link set wire up")
    assert [process.wait(300) for process in hosts.start(photos, *settings)] == [0, 0]
    assert "Resuming at step" in text("output1")
    train_here(photos, "alone", "train.global_batch_size=16", *settings)
    np.testing.assert_allclose(losses("node0"), losses("alone"), atol=2e-5)


@pytest.mark.slow
@needs_namespaces
def test_both_machines_name_a_firewall_that_opens_only_the_given_port(hosts, photos):
    hosts.ip(0, "rule add priority 1 ipproto tcp sport 29500 lookup main")
    hosts.ip(0, "rule add priority 2 ipproto tcp blackhole")
    assert [process.wait(120) for process in hosts.start(photos, "--nproc", 1)] == [2, 2]
    for output in (text("output0"), text("output1")):
        assert "through that machine's firewall" in output
        assert "frame #" not in output


@pytest.mark.slow
@needs_namespaces
@pytest.mark.parametrize("loss", ["link", "process"])
def test_a_first_host_that_is_lost_while_a_third_is_awaited_is_named(loss, hosts, photos):
    first, second = hosts.start(photos, "--nproc", 1, "--nnodes", 3)
    wait_until(lambda: "Nodes joined: [0, 1]" in text("output1"))
    if loss == "link":
        hosts.ip(0, "link set wire down")
    else:
        first.kill()
    assert second.wait(40) == 1
    assert "Lost contact with the first machine" in text("output1")
    assert "frame #" not in text("output1")


@pytest.mark.slow
@needs_namespaces
def test_a_gradient_crosses_the_link_once_for_each_machine(hosts, photos):
    crossings = {}
    for backend in ("shm", "gloo"):
        before = hosts.bytes_on_the_link()
        settings = (
            "--steps",
            40,
            f"parallel.backend={backend}",
            "parallel.strategy=ddp",
            "dino.head_hidden_dim=1024",
            "evaluation.knn_every=0",
        )
        assert [process.wait(300) for process in hosts.start(photos, *settings, folder=backend)] == [0, 0]
        gradient = sum(tensor.nbytes for _, tensor in newest(Path(f"{backend}0/checkpoints")).tensors("student"))
        crossings[backend] = (hosts.bytes_on_the_link() - before) / 40 / gradient
    print(f"Gradients on the link in each step, both ways together: {crossings}")
    assert crossings["shm"] < 2.1
    assert crossings["gloo"] > 1.4 * crossings["shm"]


@pytest.mark.slow
@needs_namespaces
def test_under_torchrun(hosts, photos, finished_run):
    torchrun = ["ip", "netns", "exec", hosts.names[0], sys.executable, "-m", "torch.distributed.run"]
    torchrun += ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29500"]
    assert "CPU, CPU" in run([*torchrun, *command_line("train", *train_arguments(photos, "run", BATCH))[1:]])
    np.testing.assert_allclose(losses("run"), losses(finished_run), atol=2e-5)
