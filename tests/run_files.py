"""Looks into a run's folder."""

from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SAME_BATCH = "train.global_batch_size=12"  # that of the `finished_run` fixture, for runs that must end like it


def names_in(folder):
    """Return the sorted names of a folder's entries."""
    return sorted(path.name for path in Path(folder).iterdir())


def contents(root):
    """Return the bytes of each file below `root`, by its relative path."""
    return {path.relative_to(root): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def tensorboard_events(run, name):
    """Return the events of one scalar, as TensorBoard reads them."""
    return EventAccumulator(str(Path(run, "tensorboard"))).Reload().Scalars(name)
