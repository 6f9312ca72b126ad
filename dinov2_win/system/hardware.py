"""This rank's device: choosing it, and measuring its memory."""

import gc
import logging
import os
import sys

import psutil
import torch

from dinov2_win.errors import UserError
from dinov2_win.system import gpus, host_memory, processes

log = logging.getLogger(__name__)

GIB = 2**30
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}  # from newer cards to older
KERNEL_BYTES = GIB // 2  # video memory for the kernels that CUDA loads as they are first used

_MAX_WORKERS = 8  # for each rank, unless the user asks for more
_WORKER_RAM = GIB // 2  # A worker holds about 280 MiB, and more while it decodes a large image.
_WORKER_COMMIT = 2 * GIB  # Windows also counts what a worker's libraries allocate and never touch.
_CARD_SHARE_OF_COMMIT = 0.75  # The most that a card gets of its rank's commit memory. The rest is for the workers.


def choose_device(wanted: str, local_rank: int) -> torch.device:
    """Select and return this rank's device. A card that torch cannot use is an error, not a reason for the CPU."""
    if wanted == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        if local_rank == 0 and (trouble := gpus.visibility_trouble()):
            log.warning("%s", trouble)
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.ones(1, device=device)  # A card that this build lacks fails here, before any rank waits for it.
        return device
    if cards := list(gpus.visible_gpus().values()):
        raise UserError(
            f"This machine has an {cards[0].name}, but torch {torch.__version__} cannot use it. "
            f"{gpus.torch_advice()}\nTo use the processor anyway, pass --device cpu."
        )
    trouble = gpus.driver_trouble() or gpus.visibility_trouble()
    if trouble:
        raise UserError(f"{trouble}\nTo use the processor anyway, pass --device cpu.")
    if wanted == "cuda" and gpus.find_gpus():
        raise UserError("--device cuda was given, but the variable CUDA_VISIBLE_DEVICES hides every card. Remove it.")
    if wanted == "cuda":
        raise UserError("--device cuda was given, but no NVIDIA card is visible. Run `dinov2-win doctor`.")
    return torch.device("cpu")


def share_cores(ranks: int) -> None:
    """Divide the cores among this machine's `ranks`, unless the user has set a number of threads."""
    if "OMP_NUM_THREADS" not in os.environ:
        cores = min(torch.get_num_threads(), processes.usable_cores())
        torch.set_num_threads(max(1, cores // ranks))


def device_identity(device: torch.device) -> str:
    """Return a string that is equal for those ranks of a machine that share a device."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def device_name(device: torch.device) -> str:
    """Return the name of the device, to show to the user."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def common_precision(precisions: list[str]) -> str:
    """Return the precision of the oldest card, given each card's best."""
    return max(precisions, key=list(DTYPES).index)


def allow_tf32(device: torch.device, dtype: torch.dtype) -> None:
    """Allow TF32 for what stays fp32 in mixed precision: products need be no finer than their inputs."""
    if device.type == "cuda" and dtype != torch.float32:
        torch.set_float32_matmul_precision("high")


def worker_count(device: torch.device, ranks: int) -> int:
    """Return the loader workers for each of a machine's `ranks`, from its cores, half its free RAM, and its commit."""
    if device.type == "cpu":
        return 0  # they would only take cores from the model
    by_cores = max(1, processes.usable_cores() // ranks - 1)  # The rank itself needs a core.
    by_ram = host_memory.free_ram() // (2 * ranks * _WORKER_RAM)
    limits = [_MAX_WORKERS, by_cores, by_ram]
    commit = _commit_for_workers(device, ranks)
    if commit is not None:
        limits.append(commit // _WORKER_COMMIT)
    return min(limits)


def worker_memory_warning(workers: int, ranks: int, device: torch.device) -> str | None:
    """Return a message if this machine lacks the memory for `workers` loader workers on each of its `ranks`."""
    total = workers * ranks
    commit = _commit_for_workers(device, ranks)
    if commit is not None and workers * _WORKER_COMMIT > commit:
        return (
            f"This machine's {total} loader workers may need {total * _WORKER_COMMIT / GIB:.0f} GiB of Windows' commit "
            f"memory, and {ranks * commit / GIB:.1f} GiB are left for them. If they fail, enlarge the page file, lower "
            "train.num_workers, or leave it at auto."
        )
    ram = host_memory.free_ram()
    if total * _WORKER_RAM > ram:
        return (
            f"This machine's {total} loader workers may need {total * _WORKER_RAM / GIB:.1f} GiB of RAM, and "
            f"{ram / GIB:.1f} GiB are free. If they fail, lower train.num_workers, or leave it at auto."
        )
    return None


def _commit_for_workers(device: torch.device, ranks: int) -> int | None:
    """Return what remains of a rank's share of commit memory once its card is full, or None if there is no limit."""
    commit = host_memory.commit_memory()
    if commit is None:
        return None
    share = commit.free // ranks
    if device.type == "cpu":
        return share
    still_to_fill = free_memory(device, 1, ranks) - torch.cuda.memory_reserved(device)
    return max(0, share - max(0, still_to_fill))


def free_host_memory() -> int:
    """Return the bytes that can still be allocated and used, given RAM and Windows' commit limit."""
    ram = host_memory.free_ram()
    commit = host_memory.commit_memory()
    return min(ram, commit.free) if commit else ram


def free_memory(device: torch.device, device_ranks: int, machine_ranks: int) -> int:
    """Return the bytes that one rank may use, if `device_ranks` share its device and `machine_ranks` its machine."""
    if device.type == "cpu":
        return free_host_memory() // device_ranks
    held = torch.cuda.memory_reserved(device)
    by_card = max(0, _free_video_memory(device) + held - KERNEL_BYTES) // device_ranks
    commit = host_memory.commit_memory()  # Windows backs the video memory of all cards with it
    if commit is None:
        return by_card
    by_commit = held + int(_CARD_SHARE_OF_COMMIT * commit.free / machine_ranks)
    return min(by_card, by_commit)


def _free_video_memory(device: torch.device) -> int:
    """On Windows, CUDA may count what other programs hold as free, so nvidia-smi is asked as well."""
    by_cuda = torch.cuda.mem_get_info(device)[0]
    by_driver = gpus.free_bytes(device_identity(device))
    return by_cuda if by_driver is None else min(by_cuda, by_driver)


def commit_advice(budget: int) -> str:
    """Return a sentence to append if it is Windows' commit limit that holds a machine's ranks to `budget` bytes."""
    commit = host_memory.commit_memory()
    if commit and _CARD_SHARE_OF_COMMIT * commit.free < budget + GIB:
        return " Windows' commit memory is the limit: enlarge the page file."
    return ""


def cap_allocator(device: torch.device, budget: int) -> None:
    """Fail on running out of video memory. The Windows driver would spill into system memory and crawl."""
    if device.type == "cuda":
        _, total = torch.cuda.mem_get_info(device)
        torch.cuda.set_per_process_memory_fraction(min(1.0, budget / total), device)


def release_memory(device: torch.device) -> None:
    """Give back the memory of unused models. Their hooks make cycles, which only the collector frees."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def forget_trials(device: torch.device) -> None:
    """Give back the video memory of trials that came before the work, and leave it out of the peak."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has held on `device`."""
    if device.type == "cuda":
        allocated = torch.cuda.max_memory_allocated(device)
        log.debug("Allocator peak: %d bytes, in %d reserved.", allocated, torch.cuda.max_memory_reserved(device))
        return allocated
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def synchronize(device: torch.device) -> None:
    """Wait until `device` has done all its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
