"""Metrics sinks for Weights & Biases and MLflow. A resumed run goes on under the same entry in each."""

import math
import time
from pathlib import Path

from dinov2_win.config import Config, flatten
from dinov2_win.system import files


class WandbSink:
    """Logs to the project `train.wandb_project`. The library's own variables, such as WANDB_MODE, apply."""

    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        import wandb

        self._run = wandb.init(
            project=config.train.wandb_project,
            name=folder.name,
            id=run_id,
            resume="allow",
            dir=files.plain(folder),
            config=flatten(config),
            settings=wandb.Settings(console="off", quiet=True),
        )
        # After a crash some steps come twice, which W&B's own step would refuse.
        self._run.define_metric("*", step_metric="iteration")

    def __str__(self) -> str:
        return "Weights & Biases"

    def log(self, iteration: int, values: dict[str, float]) -> None:
        self._run.log({"iteration": iteration} | values)

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


class MlflowSink:
    """Logs to the experiment `train.mlflow_experiment`, wherever MLFLOW_TRACKING_URI points."""

    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        import mlflow

        self._client = client = mlflow.MlflowClient()
        name = config.train.mlflow_experiment
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        earlier = client.search_runs([experiment_id], f"tags.dinov2_win_run = '{run_id}'")
        if earlier:
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
            return
        self._id = client.create_run(experiment_id, run_name=folder.name, tags={"dinov2_win_run": run_id}).info.run_id
        settings = [mlflow.entities.Param(key, str(value)) for key, value in flatten(config).items()]
        client.log_batch(self._id, params=settings)

    def __str__(self) -> str:
        return "MLflow"

    def log(self, iteration: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        milliseconds = int(1000 * time.time())
        metrics = [
            Metric(name, value, milliseconds, iteration) for name, value in values.items() if math.isfinite(value)
        ]
        self._client.log_batch(self._id, metrics, synchronous=False)  # A slow server must not hold the cards up.

    def close(self, has_failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if has_failed else "FINISHED")  # It first sends what is queued.
