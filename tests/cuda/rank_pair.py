"""Two ranks that outlive a test, since starting them takes longer than most commands do."""

import multiprocessing
import os
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait

import torch
from helpers import command_here

from dinov2_win import init_distributed


def _join(rank, folder):
    """Make this process a rank. It works in a folder of its own, so paths that ranks share must be absolute."""
    (folder / str(rank)).mkdir()
    os.chdir(folder / str(rank))
    init_distributed(rank, 2, url=str(folder / "rendezvous"))


def _call(function, *arguments):
    torch.set_float32_matmul_precision("highest")  # an earlier run in half precision leaves TF32 on
    return function(*arguments)


class RankPair:
    """Commands find the ranks' process group, and run inside it instead of starting processes."""

    def __init__(self, new_folder):
        self._new_folder = new_folder
        self._pools = []
        self._processes = []

    def call(self, function, *arguments):
        """Return both ranks' results. After a failure one may wait forever, so the next call gets new ranks."""
        if not self._pools:
            self._start()
        futures = [pool.submit(_call, function, *arguments) for pool in self._pools]
        done, pending = wait(futures, timeout=900, return_when=FIRST_EXCEPTION)
        errors = [future.exception() for future in done if future.exception()]
        if errors or pending:
            self.close()
            raise errors[0] if errors else TimeoutError("the ranks hang")
        return [future.result() for future in futures]

    def command(self, name, *arguments):
        """Run a command on the cards, and return what the first rank printed."""
        return self.call(command_here, name, *arguments, "--device", "cuda")[0]

    def close(self):
        """End both ranks."""
        for process in self._processes:
            process.kill()
        for pool in self._pools:
            pool.shutdown()
        self._pools = []
        self._processes = []

    def _start(self):
        folder = self._new_folder()
        spawn = multiprocessing.get_context("spawn")
        others = set(multiprocessing.active_children())
        for rank in range(2):
            pool = ProcessPoolExecutor(max_workers=1, mp_context=spawn, initializer=_join, initargs=(rank, folder))
            self._pools.append(pool)
            pool.submit(os.getpid)  # a pool starts its process with its first task
        self._processes = set(multiprocessing.active_children()) - others
