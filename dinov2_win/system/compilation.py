"""`torch.compile` for the functions whose passes over memory it can fuse. It may fail without ending a run.

What is compiled is not whole blocks, but the small functions between their matrix products. So attention stays packed,
a block saves what it would without a compiler, and one kernel serves any number of rows.
"""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dinov2_win.system.torch_private import allow_any_length, compile_function, tree_leaves

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")

_TOLERANCE = 0.05  # far above the rounding of half precision, and far below the error of a wrong kernel
_COMPARED_VALUES = 1 << 20  # of each result


class _Switch:
    """The state of this process. It is not a thread's own, since autograd runs backward in another."""

    is_on = False
    has_failed = False


class WrongResults(Exception):
    """A compiled function does not compute what its source does."""


@contextlib.contextmanager
def compiling(is_on: bool) -> Iterator[None]:
    """Surround work in which the `fusible` functions are to run compiled, or not."""
    previous = _Switch.is_on
    _Switch.is_on = is_on
    try:
        yield
    finally:
        _Switch.is_on = previous


def is_compiling() -> bool:
    """Return whether `fusible` functions are to run compiled."""
    return _Switch.is_on


class Fusible(Generic[P, R]):
    """A function of tensors, whose first dimensions may vary. It may overwrite its first argument, if it says so.

    Its first call with each kind of arguments is a trial, which compares the compiled values and gradients with the
    eager ones on the user's own device. After one failure, nothing further is compiled.
    """

    def __init__(self, eager: Callable[P, R], overwrites_first: bool = False) -> None:
        functools.update_wrapper(self, eager)
        self.eager = eager
        self._overwrites_first = overwrites_first
        self._passed: set[Hashable] = set()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if not _Switch.is_on:
            return self.eager(*args, **kwargs)
        kind = (torch.is_grad_enabled(), _kind_of(args))
        try:
            if kind in self._passed or self._may_start(kind, args):
                return self._compiled(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Compilers fail in many ways, but before anything is overwritten.
            log.warning("Going without torch.compile: %s.", describe_failure(error).rstrip("."))
            _Switch.has_failed = True
            self._passed.discard(kind)
        return self.eager(*args, **kwargs)

    def try_out(self, args: Sequence[Any]) -> bool:
        """Compile the function for `args`, and raise if it is wrong. Return False if an overflow hides that."""
        # These hooks hide the trial from activation checkpointing, which would expect it again in backward.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            actual = self._sample_results(self._compiled, args)
            expected = self._sample_results(self.eager, args)
        if any((~values.isfinite()).any() for values in expected):
            return False
        for own, values in zip(actual, expected, strict=True):
            error = (own.float() - values.float()).norm().item()
            underflow = torch.finfo(values.dtype).tiny * len(values) ** 0.5
            if not error <= _TOLERANCE * (values.float().norm().item() + underflow):
                raise WrongResults(f"the compiled {self.eager.__name__} differs from the eager one")
        return True

    @functools.cached_property
    def _compiled(self) -> Callable[P, R]:
        separate_compile_caches(dist.get_rank() if dist.is_initialized() else 0)
        return compile_function(self.eager)

    def _may_start(self, kind: Hashable, args: Sequence[Any]) -> bool:
        """Hold the trial of a new kind of arguments. A single row would need a kernel of its own, and gets none."""
        if _Switch.has_failed or any(own.ndim and len(own) < 2 for own in _tensors_in(args)):
            return False
        if self.try_out(args):
            self._passed.add(kind)
        return True  # even after an overflow, since a recomputed block must save what it did before

    def _sample_results(self, function: Callable[..., Any], args: Sequence[Any]) -> list[Tensor]:
        """Return evenly spaced values of each result of a call, and of each gradient. `args` stay as they are."""
        args = [_without_history(own) if isinstance(own, Tensor) else own for own in args]
        if self._overwrites_first:
            args[0] = args[0].clone()
        for tensor in _tensors_in(args):
            allow_any_length(tensor)
        results = _tensors_in(function(*args))
        if outputs := [own for own in results if own.requires_grad]:
            inputs = [own for own in _tensors_in(args) if own.requires_grad]
            results += torch.autograd.grad(outputs, inputs, [own.detach().sin() / 64 for own in outputs])
        samples = [_sample_of(own) for own in results]
        if self._overwrites_first:
            samples.append(_sample_of(args[0]))
            function(args[0].zero_(), *args[1:])  # Beside the earlier values, a small change could pass unseen.
            samples.append(_sample_of(args[0]))
        return samples


def _sample_of(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: tensor.numel() // _COMPARED_VALUES | 1].clone()


def fusible(function: Callable[P, R]) -> Fusible[P, R]:
    """Mark a function that leaves its arguments alone. They must be passed by position."""
    return Fusible(function)


def fusible_in_place(function: Callable[P, R]) -> Fusible[P, R]:
    """Mark one that overwrites its first argument."""
    return Fusible(function, overwrites_first=True)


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


def _without_history(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor.detach(), tensor.requires_grad)
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _tensors_in(values: Any) -> list[Tensor]:
    return [own for own in tree_leaves(values) if isinstance(own, Tensor)]


def _kind_of(value: Any) -> Any:
    """Return what the compiler tells apart, so that each of its kernels gets a trial."""
    if isinstance(value, Tensor):
        shape = value.shape
        has_rows = not shape or shape[0] > 1
        return type(value), value.dtype, shape[1:], has_rows, value.is_contiguous(), value.requires_grad
    if isinstance(value, tuple):
        return tuple(map(_kind_of, value))
    return type(value) if isinstance(value, nn.Module) else value


def _folder_of_rank(folder: Path, rank: int) -> str:
    if re.fullmatch(r"rank\d+", folder.name):  # from an earlier call, perhaps in a parent process
        folder = folder.parent
    return str(folder / f"rank{rank}")
