"""Ranks that are forked from a server which has imported torch, since importing it takes longer than most tests do.

The product spawns its ranks, and so do the tests of how processes start and end, and all tests on cards or on Windows.
"""

import contextlib
import importlib
import multiprocessing
import os
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np

from dinov2_win.launch import launcher

# A process cannot be forked together with its simulated cards.
CAN_FORK = sys.platform == "linux" and "CARDSIM_CARDS" not in os.environ
_PRELOADED = ["pytest", "scipy.stats", "torch._dynamo", "dinov2_win.training.trainer", "dinov2_win.commands.evaluating"]


def start_method():
    """Return the fastest way for `multiprocessing` to start a process that uses torch on the CPU."""
    if not CAN_FORK:
        return "spawn"
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(_PRELOADED)
    forkserver.ensure_running()  # Started by the launcher, it would inherit blocked signals.
    return "forkserver"


def _as_if_spawned(environment, target, arguments):
    """Call `target` with the test's environment instead of the server's, and with random numbers of its own."""
    import torch

    os.environ.clear()
    os.environ.update(environment)
    np.random.seed()
    torch.default_generator.seed()
    target(*arguments)


@contextlib.contextmanager
def forked_ranks():
    """Have the launcher fork the ranks that it starts during the block, where that is possible."""
    if not CAN_FORK:
        yield
        return
    context = multiprocessing.get_context(start_method())

    def process(target, args):
        return context.Process(target=_as_if_spawned, args=(dict(os.environ), target, args))

    forking_context = SimpleNamespace(Pipe=context.Pipe, Process=process)
    with mock.patch.object(launcher, "multiprocessing", SimpleNamespace(get_context=lambda _: forking_context)):
        yield


def _run_command(name, arguments, log):
    """Be a command's launcher, whose ranks are copies of it."""
    with open(log, "ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    context = multiprocessing.get_context("fork")
    with mock.patch.object(launcher, "multiprocessing", SimpleNamespace(get_context=lambda _: context)):
        sys.exit(importlib.import_module(f"dinov2_win.{name}").main(arguments))


def start_command(name, arguments, log):
    """Start a command on Linux, with its output in the file `log`. Return its `multiprocessing.Process`."""
    job = (dict(os.environ), _run_command, (name, list(map(str, arguments)), log))
    process = multiprocessing.get_context(start_method()).Process(target=_as_if_spawned, args=job)
    process.start()
    return process
