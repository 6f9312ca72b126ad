"""The `doctor` command."""

import logging
from dataclasses import dataclass

from dinov2_win.commands.base import Request
from dinov2_win.commands.launching import device_flag
from dinov2_win.diagnostics.checks import run_checks
from dinov2_win.diagnostics.machine import describe_machine
from dinov2_win.system.events import Finished

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DoctorRequest(Request):
    """Check that this machine can train, and say how to fix what stands in the way."""

    name = "doctor"

    device: str = device_flag()

    def run(self) -> Finished:
        for heading, text in describe_machine().items():
            log.info("%-12s%s", f"{heading}:", text)
        problems = 0
        for finding in run_checks(self.device):
            if finding.fix:
                problems += 1
                log.info("PROBLEM  %s\n         Fix: %s", finding.text, finding.fix)
            else:
                log.info("ok       %s", finding.text)
        log.info(f"Problems found: {problems}." if problems else "All is well.")
        return Finished(exit_code=1 if problems else 0)
