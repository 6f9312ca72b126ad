"""Plain-language causes and fixes for the exit codes and error messages that people meet most often."""

import re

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


_ADVICE_BY_PATTERN = {
    r"(WinError|error|code:?) <?1455|paging file is too small": (
        "Error 1455 means that Windows ran out of commit memory. Enlarge the page file or lower train.num_workers."
    ),
    r"WinError (126|1114)\b": (
        "A DLL did not load. Install the Visual C++ runtime: https://aka.ms/vs/17/release/vc_redist.x64.exe"
    ),
    r"CUDA out of memory": (
        "Set train.activation_checkpointing=true, or lower train.images_per_forward; the run resumes with either."
    ),
    r"unsupported gloo device": "This torch build's Gloo is broken. Install torch 2.11 or newer.",
    r"no kernel image is available": (
        "This torch build lacks your card. Install another: cu130 serves RTX 20 and newer, cu126 GTX 10 to RTX 40."
    ),
}


def explain_exit(code: int) -> str:
    """Describe a process's exit code, with its cause if we know that."""
    shown = f"0x{code:08X}" if code > 0xFFFF else str(code)
    cause = f" ({_EXIT_CODES[code]})" if code in _EXIT_CODES else ""
    return f"exit code {shown}{cause}"


def explain_error(text: str) -> str:
    """Return advice for an error message, or an empty string if we have none."""
    return " ".join(advice for pattern, advice in _ADVICE_BY_PATTERN.items() if re.search(pattern, text))
