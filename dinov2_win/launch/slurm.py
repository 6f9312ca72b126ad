"""Submitting a command to Slurm: one task on each node, which runs our launcher."""

import importlib
import logging
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dinov2_win.distributed.placement import slurm_address
from dinov2_win.errors import RunError, UserError
from dinov2_win.launch import launcher
from dinov2_win.system import events, gpus

log = logging.getLogger(__name__)


@dataclass
class JobRequest:
    """The resources to ask Slurm for. The fields are named after the command line's flags."""

    ngpus: int
    nodes: int
    timeout: int  # minutes
    partition: str | None
    use_volta32: bool
    comment: str | None
    exclude: str | None
    mem: str  # on each node, as sbatch takes it: 0 is all that the node has


def submit(command: str, arguments: list[str], request: JobRequest, folder: Path) -> None:
    """Queue `command` with its `arguments` as a job, whose output goes under `folder`/slurm."""
    try:
        import submitit
    except ImportError as error:
        raise UserError(f"Submitting to Slurm needs submitit: {gpus.pip_install('submitit')}") from error
    try:
        executor = submitit.SlurmExecutor(folder / "slurm" / "%j", max_num_timeout=30)
    except RuntimeError as error:
        raise UserError("Slurm's srun was not found. Submit from a login node, or leave out --slurm.") from error
    settings = {
        "job_name": f"dinov2_win-{command}",
        "nodes": request.nodes,
        "ntasks_per_node": 1,
        "gpus_per_node": request.ngpus or None,
        "cpus_per_task": 10 * request.ngpus or None,
        "mem": request.mem,
        "time": request.timeout,
        "signal_delay_s": 120,
        "partition": request.partition,
        "constraint": "volta32gb" if request.use_volta32 else None,
        "comment": request.comment,
        "exclude": request.exclude,
        "stderr_to_stdout": True,
    }
    executor.update_parameters(**{key: value for key, value in settings.items() if value is not None})
    try:
        job = executor.submit(_Task(command, arguments))
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the job: {error}") from error
    log.info("Submitted job %s. Its output goes to %s.", job.job_id, job.paths.stdout)


def was_requeued() -> bool:
    """Return whether this process is part of a Slurm job that has been started before."""
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


@dataclass
class _Task:
    """What each node of a job runs. Queued jobs hold a pickle of it, so its name and its fields must stay."""

    command: str
    arguments: list[str]

    def __call__(self) -> None:
        import submitit

        os.environ.pop(events.FOLDER_VARIABLE, None)  # That of the job which has submitted this one.
        job = submitit.JobEnvironment()
        host, port = slurm_address()
        placement = ["--nnodes", str(job.num_nodes), "--node-rank", str(job.node), "--dist-url", f"{host}:{port}"]
        module = importlib.import_module(f"dinov2_win.{self.command}")
        status = module.main([*self.arguments, *placement])
        warning = signal.Signals[f"SIG{job.USR_SIG}"]
        if status and warning in launcher.signals_received:
            # The launcher took Slurm's warning, to save first. Now submitit may have it, and requeue the job.
            signal.raise_signal(warning)
        elif status and signal.SIGTERM in launcher.signals_received:
            sys.exit(status)  # Slurm has cancelled or preempted the job, and knows whether to requeue it.
        elif status:
            raise RunError(f"{self.command} ended with exit code {status}")

    def checkpoint(self) -> Any:
        """Return the job that submitit requeues after preemption or the time limit. It resumes the run."""
        import submitit

        resuming = [argument for argument in self.arguments if argument != "--no-resume"]
        return submitit.helpers.DelayedSubmission(_Task(self.command, resuming))
