"""`torch.compile` for the transformer's blocks, as an option that can fail without ending a run."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dinov2_win.system.torch_private import compile_block

log = logging.getLogger(__name__)


class BlockCompiler:
    """Compiles the blocks of one backbone. After the first failure, all of them run eagerly.

    A block is compiled at its first call and again for each new shape, so a failure can come at any step.
    """

    def __init__(self) -> None:
        self.failed = False

    def wrap(self, eager: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Return a function that runs `eager` compiled, for as long as that works."""
        compiled = compile_with_own_cache(eager)

        def forward(*args: Any, **kwargs: Any) -> Tensor:
            if self.failed:
                return eager(*args, **kwargs)
            try:
                return compiled(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # compilers fail in many ways
                reason = describe_failure(error)
            # Compiled, a block leaves its inputs alone, so it can run again. If that fails, no compiler is to blame.
            output = eager(*args, **kwargs)
            self.failed = True
            log.warning("Going without torch.compile: %s.", reason.rstrip("."))
            return output

        return forward


def compile_with_own_cache(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile `function`, with no fallback."""
    separate_compile_caches(dist.get_rank() if dist.is_initialized() else 0)
    return compile_block(function)


def separate_compile_caches(rank: int) -> None:
    """Give this rank its own cache folders, since Windows cannot replace a file that another rank has open."""
    inductor = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or Path(torch.hub.get_dir()).with_name("inductor")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = _folder_of_rank(Path(inductor), rank)
    if os.environ.get("TRITON_CACHE_DIR"):  # by default it lies inside Inductor's
        os.environ["TRITON_CACHE_DIR"] = _folder_of_rank(Path(os.environ["TRITON_CACHE_DIR"]), rank)


def describe_failure(error: Exception) -> str:
    """Return the cause of a compiler's error, in one line."""
    cause = getattr(error, "inner_exception", error)  # torch's wrapper begins by naming only its backend
    return f"{type(cause).__name__}: {cause}".splitlines()[0]


def _folder_of_rank(folder: Path, rank: int) -> str:
    if re.fullmatch(r"rank\d+", folder.name):  # from an earlier call, perhaps in a parent process
        folder = folder.parent
    return str(folder / f"rank{rank}")
