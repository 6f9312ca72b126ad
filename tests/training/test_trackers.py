"""Weights & Biases and MLflow get a run's metrics. Both are the real libraries, writing to local folders."""

import importlib.util
import json
from pathlib import Path
from unittest import mock

import pytest
from helpers import metrics, train_here

from dinov2_win.training.train_step import TrainStep


def test_mlflow_has_one_run_across_a_resume(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    mlflow = pytest.importorskip("mlflow")
    for stop_at in (2, 4):
        assert "Could not" not in train_here(
            photos, "run", "--steps", 4, "--stop-at", stop_at, "train.mlflow_experiment=tiny"
        )

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("tiny").experiment_id])
    history = sorted(client.get_metric_history(run.info.run_id, "total_loss"), key=lambda metric: metric.step)
    assert [metric.value for metric in history] == [row["total_loss"] for row in metrics("run")]
    assert (run.data.params["train.steps"], run.info.status) == ("4", "FINISHED")

    with mock.patch.object(TrainStep, "update", side_effect=ZeroDivisionError), pytest.raises(ZeroDivisionError):
        train_here(photos, "crashed", "train.mlflow_experiment=crashed")
    (crashed,) = client.search_runs([client.get_experiment_by_name("crashed").experiment_id])
    assert crashed.info.status == "FAILED"

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://")
    assert "Could not start logging" in train_here(photos, "other", "--steps", 1, "train.mlflow_experiment=tiny")


def test_wandb_records_every_step_offline(photos, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    assert "Could not" not in train_here(photos, "run", "--steps", 3, "train.wandb_project=tiny")
    wandb.teardown()

    (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    content = log.read_bytes()  # Its records hold each value as JSON text.
    assert [json.dumps(row["total_loss"]).encode() in content for row in metrics("run")] == [True] * 3


def test_a_missing_library_is_named_with_its_command(photos, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install wandb" in train_here(photos, "run", "train.wandb_project=tiny", status=2)
