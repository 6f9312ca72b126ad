"""Turning one rank's failure into every rank's, so that they can still save or carry on together."""

import contextlib
from collections.abc import Iterator

import torch

from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import RunError
from dinov2_win.system import os_support


@contextlib.contextmanager
def failing_together(dist_ctx: DistContext) -> Iterator[None]:
    """If the block fails on any rank, raise the same `RunError` on all. The block must not call a collective."""
    failure = None
    try:
        yield
    except RunError as error:
        failure = error
    except (torch.OutOfMemoryError, MemoryError, OSError) as error:
        failure = as_run_error(error)
    if dist_ctx.all_reduce(torch.tensor(float(failure is not None))):
        raise next(error for error in dist_ctx.all_gather_object(failure) if error)


def as_run_error(error: Exception) -> RunError:
    """Keep the message's first sentences, and add our advice if we have any."""
    summary = ". ".join((str(error) or type(error).__name__).split(". ")[:2]).rstrip(".")
    return RunError(f"{summary}. {os_support.explain_error(str(error))}".strip())
