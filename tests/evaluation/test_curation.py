"""`audit` and `search` find what was planted, and change nothing."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import class_folders, command_here, picture
from PIL import Image

from dinov2_win.evaluation import curation
from dinov2_win.evaluation.neighbors import Bank


def clusters(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = torch.randn(len(labels), 32, generator=torch.Generator().manual_seed(0))
    return torch.eye(32)[labels] + 0.05 * noise, labels


def nearest_among(features):
    return curation.Nearest.among(Bank(features, torch.arange(len(features)) + 1), torch.device("cpu"))


def table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_the_vote_is_that_of_twenty_others_weighted_by_their_cosines():
    features = torch.randn(60, 8, generator=torch.Generator().manual_seed(0))
    labels = np.arange(60) % 3
    shares, winners = curation.vote_on_labels(nearest_among(features), labels)
    cosines = torch.cosine_similarity(features[:, None], features[None], dim=2).fill_diagonal_(-2).double().numpy()
    weights = np.exp(cosines / 0.07) * (cosines >= np.sort(cosines)[:, [-20]])
    votes = weights @ np.eye(3)[labels]
    np.testing.assert_allclose(shares, votes[np.arange(60), labels] / votes.sum(1), atol=1e-4)
    np.testing.assert_array_equal(winners, votes.argmax(1))


def test_two_strays_do_not_hide_each_other():
    features, _ = clusters([50, 50, 2])
    assert set(np.argsort(-curation.stray_scores(nearest_among(features)))[:2]) == {100, 101}


def test_suggestions_go_to_the_kinds_without_labels_and_not_to_strays():
    features, kinds = clusters([80, 80, 80, 1])
    is_labeled = (kinds == 0) & (np.arange(len(kinds)) % 8 == 0)
    chosen = curation.worth_labeling(features, is_labeled, 6)
    assert {1, 2} <= set(kinds[chosen]) <= {0, 1, 2}
    assert np.count_nonzero(kinds[chosen] == 0) <= 1
    assert (
        sorted(curation.worth_labeling(features[:30], is_labeled[:30], 100))
        == np.flatnonzero(~is_labeled[:30]).tolist()
    )


@pytest.mark.parametrize("count", [1, 2])
def test_the_smallest_datasets_have_rankings(count):
    features, labels = clusters([1] * count)
    nearest = nearest_among(features)
    assert len(curation.likeliest_copies(nearest, np.arange(count), labels).rows) == count - 1
    assert np.isfinite([curation.stray_scores(nearest), curation.vote_on_labels(nearest, labels)[0]]).all()
    assert sorted(curation.worth_labeling(features, labels < 0, 5)) == list(range(count))


def test_an_audit_ranks_each_planted_fault_first_and_keeps_an_edited_table(finished_run):
    data = Path("data")
    class_folders(data / "train", {"red": 12, "green": 12})
    class_folders(data / "val", {"red": 3, "green": 3}, seed=1)
    shutil.copy(data / "train/red/1.jpg", data / "train/red/again.jpg")
    shutil.copy(data / "train/red/2.jpg", data / "val/red/leak.jpg")
    picture(70, tint=(127, 0, 0)).save(data / "train/green/wrong.jpg")
    Image.new("RGB", (48, 40), (0, 0, 255)).save(data / "train/stray.jpg")
    for split in ("train", "val"):
        (data / split / "red").rename(data / split / "=1+1<script>")
    before = {path: path.read_bytes() for path in data.rglob("*.jpg")}

    arguments = ("audit", "--data", data, "--weights", finished_run, "--output-dir", "audit", "train.num_workers=0")
    command_here(*arguments)
    first, second, third, *_ = table("audit/duplicates.csv")
    assert (first["other"], first["crosses_split"]) == ("val/=1+1<script>/leak.jpg", "True")
    assert (second["identical"], second["crosses_split"]) == ("True", "False")
    assert third["identical"] == "False"
    suspect = table("audit/suspect_labels.csv")[0]
    assert (suspect["file"], suspect["suggested"]) == ("train/green/wrong.jpg", "'=1+1<script>")
    assert table("audit/strays.csv")[0]["file"] == "train/stray.jpg"
    assert [row["file"] for row in table("audit/label_next.csv")] == ["train/stray.jpg"]
    assert "<script>" not in Path("audit/report.html").read_text("utf-8")
    assert {path: path.read_bytes() for path in data.rglob("*") if path.is_file()} == before

    command_here(*arguments)
    with Path("audit/strays.csv").open("a") as file:
        file.write("checked")
    assert "strays.csv exists" in command_here(*arguments, status=2)


def test_a_search_finds_a_copy_first_and_not_the_query_itself(finished_run):
    data = class_folders(Path("data"), {"red": 6, "green": 6})
    Image.open(data / "red/3.jpg").save(data / "green/saved again.png")
    query = ("--query", data / "red/3.jpg", "--top", 4, "--output-dir", "found")
    printed = command_here("search", "--data", data, "--weights", finished_run, *query, "train.num_workers=0")
    first, *others = (row["file"] for row in table("found/matches.csv"))
    assert first == "green/saved again.png" and first in printed
    assert len(others) == 3 and all(name.startswith("red/") and name != "red/3.jpg" for name in others)
