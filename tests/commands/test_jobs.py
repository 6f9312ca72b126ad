"""A request is the same as words, as keywords and in a job, whose events any later process can follow."""

from pathlib import Path

import pytest
from helpers import TINY, metrics, request

from dinov2_win import jobs
from dinov2_win.commands.spelling import from_keywords, to_words
from dinov2_win.commands.train import TrainRequest
from dinov2_win.errors import UserError
from dinov2_win.system import events


@pytest.mark.parametrize(
    "line",
    [
        "train --data a --data b --exclude=-x --no-resume train.seed=1 --steps 3",
        "evaluate knn --weights w train.seed=1 --data a --nb-knn 1 5",
        "visualize crops --data a",
    ],
)
def test_a_request_survives_being_spelled(line):
    asked = request(*line.split())
    assert request(asked.name, *to_words(asked)) == asked


def test_keywords_mean_what_flags_do():
    keywords = {"data": [Path("a"), "b"], "steps": 3, "no_resume": True, "init": None, "gpus": [0, 2]}
    assert from_keywords(TrainRequest, keywords) == request(
        "train", "--data=a", "--data=b", "--steps=3", "--no-resume", "--gpus=0,2"
    )


@pytest.mark.parametrize(
    ("keywords", "cause"), [({"data": "D:\new"}, "backslash"), ({"steps": 0}, "steps"), ({"stesp": 1}, "stesp")]
)
def test_a_bad_keyword_is_named(keywords, cause):
    with pytest.raises(UserError, match=cause):
        from_keywords(TrainRequest, keywords)


@pytest.mark.windows
def test_another_client_follows_and_stops_a_job(photos, tmp_path):
    settings = {"steps": 100_000, "device": "cpu", "overrides": ["evaluation.knn_every=0"]}
    jobs.start(TrainRequest(data=str(photos), config=str(TINY), output_dir="run", **settings), tmp_path)

    job = jobs.Job(tmp_path)
    logged = []
    for event in job.events():
        if isinstance(event, events.Metrics):
            logged.append(event.values["total_loss"])
            if len(logged) == 2:
                job.stop()
    assert job.result() == events.Finished(str(tmp_path / "run"), exit_code=130, is_paused=True)
    assert logged == [row["total_loss"] for row in metrics("run")]
    assert Path(f"run/checkpoints/step_{len(logged):07d}").is_dir()
