"""The life of one rank: connect, run the job's function, and keep the launcher informed."""

import faulthandler
import os
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection as Pipe
from typing import Any, NamedTuple

from dinov2_win.distributed.placement import Connection, Placement
from dinov2_win.errors import RunError
from dinov2_win.system import logs, os_support, waiting


class Status(NamedTuple):
    heartbeats: int
    in_collective: bool
    stack: str


class Finished(NamedTuple):
    result: Any


def run(entry: Callable[..., Any], arguments: tuple[Any, ...], place: Placement | None, options: Connection) -> Any:
    """Call `entry` with a `DistContext` and `arguments`. Without `place`, join the existing process group."""
    os_support.prepare_for_torch()
    import torch.distributed as dist

    from dinov2_win.distributed import connect
    from dinov2_win.system import hardware

    logs.start_logging(console=place is None or place.index == 0)
    dist_ctx = connect.connect(place, options) if place else connect.join_existing_group(options)
    logs.start_logging(console=dist_ctx.local_rank == 0)
    hardware.share_cores(dist_ctx.local_size)
    result = entry(dist_ctx, *arguments)
    dist_ctx.barrier()  # nobody leaves while another still needs its half of a collective
    if place and dist_ctx.size > 1:
        dist.destroy_process_group()
    return result


def supervised(orders: Pipe, reports: Pipe, job: Pipe, place: Placement, options: Connection) -> None:
    """The main function of a process that the launcher started. The function and its arguments come through `job`."""
    os_support.become_child()
    os_support.tolerate_lost_output()
    os_support.own_children()
    os_support.prepare_for_torch()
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
        entry, arguments = job.recv()
        outcome = Finished(run(entry, arguments, place, options))
    except RunError as error:
        outcome = RunError(*error.args) if error.exit_code == RunError.exit_code else error
    except BaseException:
        text = traceback.format_exc()
        outcome = RunError(f"An error was raised:\n{text}{os_support.explain_error(text)}".rstrip())
    sys.stdout.flush()
    report(outcome)
    contact.join()  # the launcher ends us; leaving first would make the other ranks fail too, and hide the cause


def _status() -> Status:
    stacks = {
        thread: traceback.StackSummary.extract(traceback.walk_stack(frame), lookup_lines=False)
        for thread, frame in sys._current_frames().items()
    }
    files = {os.path.basename(frame.filename) for stack in stacks.values() for frame in stack}
    innermost = stacks[threading.main_thread().ident or 0][:6]
    where = "".join(f"\n  {frame.filename}, line {frame.lineno}, in {frame.name}" for frame in innermost)
    return Status(waiting.heartbeats(), bool(files & {"scheduling.py", "stores.py", "distributed_c10d.py"}), where)
