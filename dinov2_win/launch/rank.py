"""The life of one rank: connect, run the job's function, and keep the launcher informed."""

import faulthandler
import os
import pkgutil
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection as Pipe
from typing import Any, NamedTuple

from dinov2_win.distributed.placement import Connection, Placement
from dinov2_win.errors import CardsLeftOut, RunError
from dinov2_win.system import console, drives, explanations, interrupts, logs, processes, waiting
from dinov2_win.system.stacks import stacks_of_threads

# A thread with a frame in one of these packages or modules is waiting for other ranks.
_COLLECTIVE_PACKAGES = (
    "dinov2_win.distributed.backend",
    "dinov2_win.distributed.stores",
    "torch.distributed.distributed_c10d",
)
_FRAMES_SHOWN = 6

Entry = Callable[..., Any] | str


class Status(NamedTuple):
    """What a rank tells the launcher twice a second, so that a hang can be traced to the rank that causes it."""

    heartbeats: int
    in_collective: bool
    stack: str  # the innermost frames of the main thread


class Finished(NamedTuple):
    """A rank's last report, if its function returned."""

    result: Any


def run(entry: Entry, arguments: tuple[Any, ...], place: Placement | None, options: Connection) -> Any:
    """Call `entry` with a `DistContext` and `arguments`. Without `place`, join the existing process group."""
    processes.prepare_for_torch()
    import torch.distributed as dist

    from dinov2_win.distributed import connect
    from dinov2_win.system import hardware

    logs.start_logging(to_console=place is None or place.index == 0)
    dist_ctx = connect.connect(place, options) if place else connect.join_existing_group(options)
    logs.start_logging(to_console=dist_ctx.local_rank == 0)
    dist_ctx.may_leave_out_cards = options.may_leave_out_cards
    dist_ctx.times_out_of_memory = options.times_out_of_memory
    hardware.share_cores(dist_ctx.local_size)
    function = pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
    with drives.waiting_for_data(options.wait_seconds):
        result = function(dist_ctx, *arguments)
    dist_ctx.barrier()  # nobody leaves while another still needs its half of a collective
    if place and dist_ctx.size > 1:
        dist.destroy_process_group()
    return result


def supervised(orders: Pipe, reports: Pipe, job: Pipe, place: Placement, options: Connection) -> None:
    """Run as a rank that the launcher started, and never return.

    The function, its arguments and the guarded output folders come through `job`, and a request to stop through
    `orders`. Each `Status` goes to `reports`, and so does the outcome.
    """
    interrupts.become_child()
    console.tolerate_lost_output()
    processes.own_children()
    processes.prepare_for_torch()
    faulthandler.enable()
    lock = threading.Lock()

    def report(message: Status | Finished | RunError) -> None:
        with lock:
            reports.send(message)

    def stay_in_touch() -> None:
        try:
            while True:
                if orders.poll(0.5) and orders.recv() == "stop":
                    waiting.stop_requested.set()
                report(_status())
        finally:
            os._exit(1)  # the launcher is gone

    contact = threading.Thread(target=stay_in_touch, daemon=True)
    contact.start()
    outcome: Finished | RunError
    try:
        entry, arguments, guards = job.recv()
        drives.adopt(guards)
        outcome = Finished(run(entry, arguments, place, options))
    except CardsLeftOut as error:
        outcome = error
    except RunError as error:
        # The launcher would have to import a subclass to unpickle it, and perhaps torch with it.
        outcome = RunError(str(error)) if error.exit_code == RunError.exit_code else error
    except BaseException:
        text = traceback.format_exc()
        outcome = RunError(f"An error was raised:\n{text}{explanations.explain_error(text)}".rstrip())
    sys.stdout.flush()
    report(outcome)
    contact.join()  # the launcher ends us; leaving first would make the other ranks fail too, and hide the cause


def _status() -> Status:
    stacks = stacks_of_threads()
    modules = {location.module for stack in stacks.values() for location in stack}
    main_stack = stacks[threading.main_thread().ident or 0]
    return Status(
        heartbeats=waiting.heartbeats(),
        in_collective=any(module.startswith(_COLLECTIVE_PACKAGES) for module in modules),
        stack="".join(f"\n  {location.description}" for location in main_stack[:_FRAMES_SHOWN]),
    )
