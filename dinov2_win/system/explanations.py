"""Plain-language causes and fixes for the exit codes and error messages that people meet most often."""

import re

from dinov2_win.system import gpus

# Windows reports a crash as an NTSTATUS code. Elsewhere, Python reports the negated number of the signal.
_EXIT_CODES = {
    0xC0000005: "an access violation in native code; update the NVIDIA driver and run `dinov2-win doctor`",
    0xC000001D: "an illegal instruction: a library needs a newer processor",
    0xC00000FD: "a stack overflow",
    0xC000012D: "out of commit memory; enlarge the page file or lower train.num_workers",
    0xC0000135: "a missing DLL; install the Visual C++ runtime",
    0xC000013A: "its console was closed or interrupted",
    0xC0000374: "heap corruption in native code",
    0xC0000409: "a native library aborted",
    -4: "SIGILL: a library needs a newer processor",
    -6: "SIGABRT: a native library aborted",
    -7: "SIGBUS: a mapped file or shared memory ran out",
    -9: "SIGKILL: it was killed, perhaps by the system for lack of memory",
    -11: "SIGSEGV: an access violation in native code",
}

# A card fails in these ways for reasons outside the program, and works again in a new process.
_CARD_FAULTS = {
    r"unspecified launch failure|CUDA_ERROR_LAUNCH_FAILED": (
        "The card failed in the middle of its work, as it does when the driver is reset. If this recurs, undo any "
        "overclocking, check the card's power and cooling, and update the NVIDIA driver."
    ),
    r"launch timed out|CUDA_ERROR_LAUNCH_TIMEOUT": (
        "The system reset a card that was busy for too long, which on Windows is two seconds. If this recurs, close "
        "other programs that use the card, or lower train.images_per_forward."
    ),
    r"CUDA (driver )?error: out of memory|CUDA_ERROR_OUT_OF_MEMORY": (
        "The driver itself found no memory: another program has taken video memory, or on Windows commit memory ran "
        "out. If this recurs, close other programs, enlarge the page file, or lower train.num_workers."
    ),
}

_ADVICE_BY_PATTERN = {
    **_CARD_FAULTS,
    r"(WinError|error|code:?) <?1455|paging file is too small": (
        "Error 1455 means that Windows ran out of commit memory. Enlarge the page file or lower train.num_workers."
    ),
    r"WinError (126|1114)\b": (
        "A DLL did not load. Install the Visual C++ runtime: https://aka.ms/vs/17/release/vc_redist.x64.exe"
    ),
    r"CUDA out of memory": (
        "Set train.activation_checkpointing=true, or lower train.images_per_forward; the run resumes with either."
    ),
    r"WinError 4551\b|Application Control policy has blocked": (
        "Windows blocked a library that is not signed, so installing it again does not help. Turn Smart App Control "
        "off under Windows Security > App & browser control. On a company's PC, ask for this Python to be allowed."
    ),
}

# Another installation of torch mends these.
_WRONG_BUILDS = {
    r"unsupported gloo device": "This torch build's Gloo is broken. Install torch 2.11 or newer.",
    r"no kernel image is available": (
        "This torch build lacks your card. Install another: cu130 serves RTX 20 and newer, cu126 GTX 10 to RTX 40."
    ),
    r"Torch not compiled with CUDA": "This torch build is for the CPU alone.",
}

_FAILED_IMPORT = r"""[\\/]torch(vision)?[\\/]__init__\.py", line \d+, in <module>|No module named 'torch(vision)?'"""


def explain_exit(code: int) -> str:
    """Describe a process's exit code, with its cause if we know that."""
    shown = f"0x{code:08X}" if code > 0xFFFF else str(code)
    cause = f" ({_EXIT_CODES[code]})" if code in _EXIT_CODES else ""
    return f"exit code {shown}{cause}"


def explain_error(text: str) -> str:
    """Return advice for an error message, or an empty string if we have none."""
    if causes := _matches(_WRONG_BUILDS, text):
        return " ".join([*causes, gpus.torch_advice()])
    if advice := _matches(_ADVICE_BY_PATTERN, text):
        return " ".join(advice)
    if is_failed_torch_import(text):
        return f"PyTorch cannot be imported: it is missing or damaged. {gpus.torch_advice()}"
    return ""


def is_card_fault(text: str) -> bool:
    """Return whether an error message shows a passing failure of a card, after which a restart may well succeed."""
    return bool(_matches(_CARD_FAULTS, text))


def is_out_of_memory(text: str) -> bool:
    """Return whether an error message says that torch needed more video memory than it was allowed."""
    return "CUDA out of memory" in text


def is_unusable_card(text: str) -> bool:
    """Return whether an error message says that this torch build has no code for a card."""
    return "no kernel image is available" in text


def is_failed_torch_import(traceback_text: str) -> bool:
    """Return whether a traceback comes from importing torch or torchvision."""
    return re.search(_FAILED_IMPORT, traceback_text) is not None


def _matches(advice_by_pattern: dict[str, str], text: str) -> list[str]:
    return [advice for pattern, advice in advice_by_pattern.items() if re.search(pattern, text)]
