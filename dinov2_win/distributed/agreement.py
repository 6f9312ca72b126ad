"""Turning one rank's failure into every rank's, so that they can still save or carry on together."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import PeerError, RunError
from dinov2_win.system import explanations

log = logging.getLogger(__name__)


@contextlib.contextmanager
def failing_together(dist_ctx: DistContext) -> Iterator[None]:
    """If the block fails on any rank, raise the same `RunError` on all. The block must not call a collective."""
    failure = None
    try:
        yield
    except PeerError:
        raise
    except RunError as error:
        failure = error
    except Exception as error:  # No narrower type will do: a failed allocation on the host is a plain RuntimeError.
        log.debug("This rank failed.", exc_info=True)
        failure = as_run_error(error)
    failed_ranks = dist_ctx.all_reduce(torch.tensor(1.0 if failure else 0.0))
    if failed_ranks > 0:
        failures = dist_ctx.all_gather_object(failure)
        raise next(error for error in failures if error)


def as_run_error(error: Exception) -> RunError:
    """Return a `RunError` with the first two sentences of `error`, and our advice if we have any."""
    message = str(error) or type(error).__name__
    summary = ". ".join(message.split(". ")[:2]).rstrip(".")
    return RunError(f"{summary}. {explanations.explain_error(str(error))}".strip())
