"""Reading the stacks of threads that are running."""

import gc
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest

from dinov2_win.system.stacks import stacks_of_threads

DEPTH = 600  # so that the frames fill blocks of memory of their own, which Python gives back as the thread returns


def descend(depth, has_arrived, may_return):
    if depth:
        descend(depth - 1, has_arrived, may_return)
    else:
        has_arrived.set()
        may_return.wait()


def frames_seen_if_a_collection_ends_the_thread(allocations):
    """Read a deep stack while a collection is due after `allocations`, which lets the stack's thread return."""
    has_arrived, may_return = threading.Event(), threading.Event()
    thread = threading.Thread(target=descend, args=(DEPTH, has_arrived, may_return))
    thread.start()
    has_arrived.wait()

    def let_it_return(*_):
        may_return.set()
        thread.join()

    gc.collect()
    gc.set_threshold(allocations)
    gc.callbacks.append(let_it_return)
    stack = stacks_of_threads()[thread.ident]
    gc.callbacks.remove(let_it_return)
    let_it_return()
    return sum(location.description.endswith("in descend") for location in stack)


@pytest.mark.windows
def test_a_stack_is_read_whole_though_garbage_is_due_for_collection():
    # The fault kills its process, and needs the collection to fall on the allocation of a frame.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        counts = list(process.map(frames_seen_if_a_collection_ends_the_thread, range(200, 204)))
    assert counts == [DEPTH + 1] * 4


def test_garbage_is_collected_as_before_once_the_stacks_are_read():
    before = gc.get_threshold(), gc.isenabled()
    stacks_of_threads()
    assert (gc.get_threshold(), gc.isenabled()) == before
