"""This rank's device: choosing it, and measuring its memory."""

import logging
import os
import sys
from pathlib import Path

import psutil
import torch

from dinov2_win.errors import UserError
from dinov2_win.system import gpus, os_support

log = logging.getLogger(__name__)

GIB = 2**30
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}  # from newer cards to older
KERNEL_BYTES = GIB // 2  # video memory for the kernels that CUDA loads as they are first used

_WORKER_BYTES = GIB * (2 if os_support.WINDOWS else 1)  # on Windows, importing a CUDA build commits much memory


def choose_device(wanted: str, local_rank: int) -> torch.device:
    if wanted != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        return device
    if wanted != "cpu" and gpus.visible_gpu_count():
        found = gpus.find_gpus()
        raise UserError(
            f"This machine has an {found[0].name}, but torch {torch.__version__} cannot use it. "
            f"{gpus.torch_advice(found)}\nTo use the processor anyway, pass --device cpu."
        )
    if wanted != "cpu" and (trouble := gpus.driver_trouble()):
        raise UserError(f"{trouble}\nTo use the processor anyway, pass --device cpu.")
    if wanted == "cuda":
        raise UserError("--device cuda was given, but no NVIDIA card is visible. Run `dinov2-win doctor`.")
    return torch.device("cpu")


def share_cores(ranks: int) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), os_support.usable_cores()) // ranks))


def device_identity(device: torch.device) -> str:
    """Equal for ranks of one machine that share a device."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def best_precision(device: torch.device) -> str:
    if device.type == "cpu":
        return "fp32"
    capability = torch.cuda.get_device_capability(device)
    return "bf16" if capability >= (8, 0) else "fp16" if capability >= (7, 0) else "fp32"


def common_precision(precisions: list[str]) -> str:
    return max(precisions, key=list(DTYPES).index)


def allow_tf32(device: torch.device, dtype: torch.dtype) -> None:
    """In half precision the logits stay fp32, but their products need be no finer than their inputs."""
    if device.type == "cuda" and dtype != torch.float32:
        torch.set_float32_matmul_precision("high")


def worker_count(device: torch.device, ranks: int) -> int:
    """Loader workers for each of a machine's `ranks`, from its cores and half its free memory."""
    if device.type == "cpu":
        return 0  # they would only take cores from the model
    return max(
        0, min(8, max(1, os_support.usable_cores() // ranks - 1), free_host_memory() // (2 * ranks * _WORKER_BYTES))
    )


def worker_memory_warning(workers: int, ranks: int) -> str | None:
    """Returns a message if this machine lacks the memory for `workers` loader workers on each of its `ranks`."""
    needed = workers * ranks * _WORKER_BYTES
    free = free_host_memory()
    if needed <= free:
        return None
    return (
        f"This machine's {workers * ranks} loader workers may need {needed / GIB:.0f} GiB of memory, and "
        f"{free / GIB:.1f} GiB are free. If they fail, lower train.num_workers, or leave it at auto."
        f"{commit_advice(free)}"
    )


def free_host_memory() -> int:
    """Bytes that can still be allocated, given RAM, Windows' commit limit and a container's limit."""
    limits = [psutil.virtual_memory().available]
    if commit := os_support.commit_memory():
        limits.append(commit.free)
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limits)


def free_memory(device: torch.device, device_ranks: int, machine_ranks: int) -> int:
    """One rank's share."""
    if device.type == "cpu":
        return free_host_memory() // device_ranks
    free = max(0, _free_video_memory(device) + torch.cuda.memory_reserved(device) - KERNEL_BYTES)
    commit = os_support.commit_memory()  # Windows backs the video memory of all cards with it
    return min(free // device_ranks, commit.free // machine_ranks) if commit else free // device_ranks


def _free_video_memory(device: torch.device) -> int:
    """On Windows, CUDA may count what other programs hold as free, so nvidia-smi is asked as well."""
    by_cuda = torch.cuda.mem_get_info(device)[0]
    by_driver = gpus.free_bytes(device_identity(device))
    return by_cuda if by_driver is None else min(by_cuda, by_driver)


def commit_advice(budget: int) -> str:
    """A sentence if it is Windows' commit limit that holds a machine's ranks to `budget` bytes."""
    commit = os_support.commit_memory()
    return (
        " Windows' commit memory is the limit: enlarge the page file." if commit and commit.free < budget + GIB else ""
    )


def cap_allocator(device: torch.device, budget: int) -> None:
    """Fail on running out of video memory. The Windows driver would spill into system memory and crawl."""
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, budget / torch.cuda.mem_get_info(device)[1]), device)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        allocated = torch.cuda.max_memory_allocated(device)
        log.debug("Allocator peak: %d bytes, in %d reserved.", allocated, torch.cuda.max_memory_reserved(device))
        return allocated
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
