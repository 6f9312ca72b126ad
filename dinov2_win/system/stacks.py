"""Where each thread of this process stands, read while the threads go on running."""

import gc
import sys
import traceback
from types import FrameType
from typing import NamedTuple


class Location(NamedTuple):
    """Where one frame stands."""

    module: str
    description: str


def stacks_of_threads() -> dict[int, list[Location]]:
    """Return each thread's stack, from its innermost frame outward. Only one thread of a process may call this."""
    # Python 3.11 may collect garbage in the middle of fetching a frame. If a finalizer then lets the frame's thread
    # return, the fetch reads freed memory and the process dies. A threshold of 0 puts the collection off.
    # `gc.disable` would not do, since other threads flip that switch too, as torch's checkpoints do.
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        # No variable may keep the frames: with our own among them, that cycle would keep other threads' tensors alive.
        return {thread: _locations(frame) for thread, frame in sys._current_frames().items()}
    finally:
        gc.set_threshold(*thresholds)


def _locations(innermost: FrameType) -> list[Location]:
    locations = []
    for frame, line in traceback.walk_stack(innermost):
        module = frame.f_globals.get("__name__") or ""
        locations.append(Location(module, f"{frame.f_code.co_filename}, line {line}, in {frame.f_code.co_name}"))
    return locations
