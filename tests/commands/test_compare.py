"""`compare` scores runs as they score themselves, always beside their start."""

import csv
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, command_here, metrics, picture, request, train_here

from dinov2_win.commands.spelling import to_words
from dinov2_win.config import build_config, parse_overrides, resolve
from dinov2_win.evaluation.intervals import Interval, interval_over_seeds
from dinov2_win.evaluation.scores import Classification
from dinov2_win.reports.comparison import Comparison, Standing
from dinov2_win.storage.run_folder import write_config
from dinov2_win.storage.run_status import RunStatus

COMMON = ("--common", f'--config "{TINY}" --steps 2', "--device", "cpu", "train.num_workers=0")


def scores():
    return {
        row["model"]: row for row in csv.DictReader(Path("runs/compare/scores.csv").read_text("utf-8-sig").splitlines())
    }


def standing(name, right, start=None):
    ranking = (np.arange(200) >= right).astype(int)[:, None]
    outcome = Classification(["a", "b"], np.arange(200), np.arange(200), np.zeros((200, 1), int), ranking)
    return Standing(name, outcome=outcome, start=start, image_size=56)


@pytest.mark.parametrize(
    ("rights", "words"),
    [
        ((120, 140), "Every run is worse"),
        ((120, 149), "Every run scores below"),
        ((120, 151), "No run beats"),
        ((120, 180), "The best run is second"),
    ],
)
def test_the_verdict_begins_with_whether_any_run_has_helped(rights, words):
    start = standing("start", 150)
    runs = [standing(name, right, start) for name, right in zip(("first", "second"), rights)]
    assert Comparison(runs, [start], "k-NN").verdict()[0].startswith(words)


def test_seeds_that_disagree_widen_the_interval_and_those_that_agree_do_not_narrow_it():
    own = [Interval(1, 3)] * 3
    assert interval_over_seeds([2, 2, 2], own) == (1, 3)
    assert interval_over_seeds([0, 2, 4], own).low == pytest.approx(2 - np.hypot(1, 4.303 * 2 / 3**0.5), abs=1e-2)


def test_recipes_are_trained_over_seeds_and_a_failure_does_not_stop_the_others(photos, other_photos):
    blocked = Path("runs/compare/broken")
    blocked.parent.mkdir(parents=True)
    blocked.write_text("A file is in the way.")
    recipes = ("--recipe", "broken", "", "--recipe", "usual", "", "--recipe", "overhead", "augment.preset=overhead")
    printed = command_here("compare", "--data", photos, "--val-data", other_photos, *COMMON, "--seeds", 2, *recipes)
    found = scores()
    assert found["broken, seed 1"]["remark"].startswith("failed")
    assert found["start: random weights of seed 1"]["score"]
    for name in ("usual", "overhead"):
        rows = metrics(f"runs/compare/{name}/seed1")
        assert float(found[f"{name}, seed 1"]["score"]) == pytest.approx(rows[-1]["knn_top1"])
        assert float(found[f"{name}, seed 1"]["gain"]) == pytest.approx(rows[-1]["knn_top1"] - rows[0]["knn_top1"])
    assert "augment.preset" in printed and "optim.base_lr" not in printed
    assert "Recipes, with the luck" in Path("runs/compare/report.html").read_text("utf-8")


@pytest.mark.parametrize("mistake", ["optim.base_rl=1", "--init nowhere.pth", "--init RUN crops.global_crops_size=18"])
def test_every_recipe_is_checked_before_any_is_trained(mistake, photos, finished_run):
    recipes = ("--recipe", "good", "", "--recipe", "bad", mistake.replace("RUN", str(finished_run)))
    assert "The recipe bad:" in command_here("compare", "--data", photos, *COMMON, *recipes, status=2)
    assert not Path("runs/compare/good").exists()


def test_finished_runs_are_scored_on_their_own_data_beside_the_model_they_began_from(
    photos, other_photos, finished_run
):
    train_here(photos, "later", "--init", finished_run, "--val-data", other_photos, "--stop-at", 2)
    command_here("compare", "later", finished_run, "train.num_workers=0")
    found = scores()
    assert found[f"start: {finished_run.name}"]["score"] == found[finished_run.name]["score"]
    assert found["later"]["remark"] == "paused, at step 2 of 8"


def test_recipes_survive_being_spelled():
    asked = request("compare", "a", "--data", "d", "--recipe", "x", "--init y z=1", "--recipe", "w", "")
    assert request("compare", *to_words(asked)) == asked


def test_a_recipe_leaves_alone_the_images_of_a_score_by_numbers():
    for number in range(30):
        picture(number, tint=(4 * number, 0, 0)).save(f"{number}.png")
    Path("table.csv").write_text("file,area\n" + "\n".join(f"{number}.png,{number}.5" for number in range(30)))
    printed = command_here("compare", "--data", "table.csv", *COMMON, "--recipe", "usual", "")
    assert "over its 25 images" in printed and "has trained on" not in printed.replace("has not trained on", "")
    assert scores()["usual"]["gain"]


def test_labels_that_may_be_classes_or_grades_are_asked_about_before_any_training():
    for number in range(12):
        picture(number).save(f"{number}.png")
    Path("table.csv").write_text("file,severity\n" + "\n".join(f"{number}.png,{number % 4}" for number in range(12)))
    assert "--task regress" in command_here("compare", "--data", "table.csv", *COMMON, "--recipe", "a", "", status=2)
    assert not Path("runs/compare/a").exists()


@pytest.mark.parametrize("length", ["train.steps=7", "optim.epochs=3"])
def test_a_run_in_brief_has_its_data_and_its_length(length):
    config = build_config(parse_overrides([length, "optim.warmup_epochs=1", "train.dataset_path=first\nsecond"]))
    write_config(Path.cwd(), config)
    brief = RunStatus.of(Path.cwd(), in_brief=True).config
    assert (brief.total_steps, brief.train.dataset_path) == (resolve(config).total_steps, "first\nsecond")
