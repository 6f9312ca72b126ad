"""Turning one rank's failure into every rank's, so that they can still save or carry on together."""

import contextlib
from collections.abc import Iterator

import torch

from dinov2_win.distributed.context import World
from dinov2_win.errors import RunError
from dinov2_win.system import os_support


@contextlib.contextmanager
def failing_together(world: World) -> Iterator[None]:
    """If the block fails on any rank, raise the same `RunError` on all. The block must not call a collective."""
    failure = None
    try:
        yield
    except RunError as error:
        failure = error
    except (torch.OutOfMemoryError, MemoryError, OSError) as error:
        failure = as_run_error(error)
    if world.sum(torch.tensor(float(failure is not None))):
        raise next(error for error in world.collect(failure) if error)


def as_run_error(error: Exception) -> RunError:
    """Keep the message's first sentences, and add our advice if we have any."""
    summary = ". ".join((str(error) or type(error).__name__).split(". ")[:2]).rstrip(".")
    return RunError(f"{summary}. {os_support.explain_error(str(error))}".strip())
