"""A machine that ends, or that a firewall hides, while the ranks are connecting."""

import concurrent.futures
import multiprocessing
import os
import time
import types

import psutil
import pytest
from forking import start_method
from helpers import free_port

from dinov2_win.distributed import connect, firewall, stores
from dinov2_win.distributed.placement import Connection, Placement, TcpAddress
from dinov2_win.errors import PeerError, UserError
from dinov2_win.system import waiting


@pytest.fixture(autouse=True)
def no_stop_requested():
    waiting.stop_requested.clear()


def join(node, port):
    place = Placement(TcpAddress("127.0.0.1", port), node=node, nodes=2, machine=f"machine {node}")
    connect.connect(place, Connection("cpu", timeout=120))


def join_and_fail(node, port, stage, how):
    def fail(*_):
        time.sleep(0.3)  # The other has yet to read the last answer.
        if how == "freezes":  # To its clients, this is a machine without power.
            psutil.Process().suspend()
        os._exit(1)

    setattr(connect, stage, fail)
    join(node, port)


@pytest.mark.parametrize(
    ("lost", "stage", "how", "message"),
    [
        (1, "_find_machines", "ends", r"Ranks \[1\] did not answer"),
        (1, "_choose_devices", "ends", r"Ranks \[1\] did not answer"),
        (0, "_choose_devices", "ends", "Lost contact with the first machine"),
        (0, "_choose_devices", "freezes", "Lost contact with the first machine"),
    ],
)
def test_a_machine_that_is_lost_while_connecting_is_named_within_seconds(lost, stage, how, message, monkeypatch):
    for module in (connect, stores):
        monkeypatch.setattr(module, "ANSWER_SECONDS", 1)
    port = free_port()
    other = multiprocessing.get_context(start_method()).Process(target=join_and_fail, args=(lost, port, stage, how))
    other.start()
    started = time.monotonic()
    try:
        with pytest.raises(PeerError, match=message):
            join(1 - lost, port)
    finally:
        other.kill()
        other.join()
        time.sleep(0.1)  # A call that was left behind now fails, and torch's warning belongs to this test.
    assert time.monotonic() - started < 60


def test_a_firewall_that_opens_only_the_given_port_is_named_on_all_machines(monkeypatch):
    def drop(*_, **__):
        raise TimeoutError("timed out")

    monkeypatch.setattr(firewall, "socket", types.SimpleNamespace(create_connection=drop))
    port = free_port()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for attempt in [pool.submit(join, node, port) for node in range(2)]:
            with pytest.raises(UserError, match=r"cannot reach port \d+ of 127.0.0.1 \(timed out\).*firewall"):
                attempt.result()
