"""Each task goes from files to a model, which says the same through `predict`, `load_model` and its ONNX example."""

import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from dinov3_models import save_small
from forking import forked_ranks
from helpers import class_folders, command_here, command_on_ranks, metrics, picture, request, run, train_here
from PIL import Image
from sklearn.metrics import roc_auc_score

import dinov2_win
from dinov2_win.storage.lineage import origin_of
from dinov2_win.storage.reading import read_weights
from dinov2_win.storage.tensor_files import read_tensor_file

WITHOUT_TORCH = (
    "import runpy, sys; sys.modules.update(torch=None, dinov2_win=None); "
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


def write_table(labels, heading="label"):
    Path("data").mkdir()
    rows = [f"file,{heading}"]
    for number, (label, tint) in enumerate(labels):
        picture(number, tint=tint).save(f"data/{number}.png")
        rows.append(f"{number}.png,{label}")
    Path("data/labels.csv").write_text("\n".join(rows))


def write_classes():
    write_table([("red", (90, 0, 0)), ("=green", (0, 90, 0))] * 20)


def write_tags():
    write_table([("red", (120, 0, 0)), ("red|blue", (120, 0, 120)), ("blue", (0, 0, 120)), ("(none)", (0, 0, 0))] * 15)


def write_numbers():
    write_table([(number + 0.5, (3 * number, 0, 0)) for number in range(50)], "weight")


def spotted(number, size=(48, 40)):
    pixels = np.array(picture(number, size)) // 3
    mask = np.zeros(pixels.shape[:2], np.uint8)
    mask[5 + number % 7 : 23, 9 : 20 + number % 13] = 1
    pixels[mask > 0] = (250, 20, 20)
    return pixels, mask


def write_masks():
    for folder, part in (("images", 0), ("masks", 1)):
        Path("data", folder).mkdir(parents=True)
        for number in range(15):
            Image.fromarray(spotted(number)[part]).save(f"data/{folder}/{number}.png")


def write_defects():
    for folder, numbers in (("train/good", range(12)), ("test/good", range(12, 18)), ("test/spot", range(18, 24))):
        Path("data", folder).mkdir(parents=True)
        for number in numbers:
            pixels = spotted(number)[0] if "spot" in folder else np.array(picture(number)) // 3
            Image.fromarray(pixels).save(f"data/{folder}/{number}.png")


TASKS = {
    "classify": (write_classes, "top1", 85),
    "multilabel": (write_tags, "map", 85),
    "regress": (write_numbers, "r2", 0.5),
    "segment": (write_masks, "miou", 85),
    "anomaly": (write_defects, "auroc", 85),
}


def fit(weights, *arguments, output="model", call=command_here, status=0):
    words = ("--weights", weights, "--data", "data", "--output-dir", output, "train.num_workers=0", *arguments)
    return call("fit", *words, status=status)


def results(folder="model"):
    return json.loads(Path(folder, "results.json").read_bytes())


@pytest.mark.parametrize("task", TASKS)
def test_each_task_is_settled_learned_and_served_alike(task, finished_run):
    write, key, least = TASKS[task]
    write()
    fit(finished_run)
    assert results()["task"] == task
    assert results()[key] > least
    assert Path("model/report_fit.html").stat().st_size

    Path("new").mkdir()
    files = [f"new/{number}.png" for number in range(4)]
    for number, file in enumerate(files):
        (picture(90, (70, 40), (120, 0, 0)) if number == 0 else Image.fromarray(spotted(number)[0])).save(file)
    command_here("predict", "--model", "model", "--data", "new", "--output", "predicted")
    predicted = list(csv.DictReader(io.StringIO(Path("predicted/predictions.csv").read_text("utf-8-sig"))))
    loaded = dinov2_win.load_model("model").predict(files)
    command_here("export", "--model", "model", "--format", "onnx", "--output-dir", "onnx")
    exported = list(csv.DictReader(io.StringIO(run([sys.executable, "-c", WITHOUT_TORCH, "onnx/example.py", *files]))))

    for row, own, example in zip(predicted, loaded, exported, strict=True):
        if task == "segment":
            mask = np.array(Image.open(Path("predicted", row["mask"])))
            assert (mask == own.mask).all()
            assert (mask == np.array(Image.open(example["mask"]))).mean() > 0.99
        elif task == "regress":
            assert [own.value, float(example["label"])] == pytest.approx([float(row["label"])] * 2, abs=0.2)
        else:
            assert row["label"] == example["label"]
            assert row["label"].lstrip("'") == own.label


@pytest.mark.parametrize("task", ["multilabel", "regress", "segment"])
def test_fine_tuning_starts_from_the_frozen_head_and_keeps_the_better(task, finished_run):
    write, key, _ = TASKS[task]
    write()
    adapters = ("--config", "lora", "adapt.lora_rank=2") if task == "regress" else ()
    fit(finished_run, "--train-backbone", "--steps", "2", "optim.base_lr=1e-9", *adapters)
    assert "supervised_loss" in metrics("model/fine_tuning")[-1]
    found = results()
    assert found["fine_tuned"][key] == pytest.approx(found["frozen"][key], rel=0.3)
    assert found[key] == found[found["kept"]][key]
    selection = found["selection"]
    assert (found["kept"] == "fine_tuned") == (selection["fine_tuned"][key] >= selection["frozen"][key])


def test_fine_tuning_is_the_same_on_two_sharded_ranks_with_a_pause(finished_run):
    write_classes()
    settings = ("--train-backbone", "--steps", "4", "train.batch_size_per_gpu=4", "train.global_batch_size=8")
    fit(finished_run, *settings, output="one")
    sharded = (*settings, "--nproc", "2", "parallel.strategy=fsdp")
    fit(finished_run, *sharded, "--stop-at", "2", output="two", call=command_on_ranks)
    assert not Path("two/results.json").exists()
    fit(finished_run, *sharded, output="two", call=command_on_ranks)

    one, two = (read_tensor_file(Path(own, "fine_tuning/teacher_checkpoint.pth"))[0] for own in ("one", "two"))
    torch.testing.assert_close(one, two, atol=2e-5, rtol=1e-3)
    tuned = one.get("teacher", one)
    assert not tuned["backbone.norm.weight"].equal(dinov2_win.load_backbone(finished_run).state_dict()["norm.weight"])


def test_a_paused_fit_does_not_pass_an_earlier_result_off_as_its_own(finished_run):
    write_classes()
    fit(finished_run)
    words = ("--weights", finished_run, "--data", "data", "--output-dir", "model", "train.num_workers=0")
    with forked_ranks():
        assert request("fit", *words, "--train-backbone", "--stop-at", 1).run().is_paused


@pytest.mark.parametrize(
    ("labels", "arguments", "words"),
    [
        (["cat"] * 6, (), "at least two"),
        ([""] * 6, ("--label-column", "label"), "empty"),
        (["1.5", "2.5", "3.5", "n.d.", "4.5", "5.5"], (), "'n.d.', which is not a number"),
    ],
)
def test_bad_labels_are_refused_before_any_work(labels, arguments, words, finished_run):
    write_table([(label, (0, 0, 0)) for label in labels])
    assert words in fit(finished_run, *arguments, status=2)
    assert not Path("model").exists()


def test_a_class_with_one_image_is_learned_but_not_scored(finished_run):
    class_folders(Path("data"), {"red": 10, "green": 10, "blue": 1})
    fit(finished_run)
    assert any("blue" in warning for warning in results()["warnings"])
    assert "blue" in dinov2_win.load_model("model").classes


def test_a_geotiff_gives_one_mask_in_its_place(finished_run):
    write_masks()
    fit(finished_run, "data.tile_size=32")
    pixels, mask = spotted(3, size=(100, 70))
    place = [(33550, "d", 3, (10.0, 10.0, 0.0)), (33922, "d", 6, (0.0, 0.0, 0.0, 5e5, 4e6, 0.0))]
    Path("new").mkdir()
    tifffile.imwrite("new/scene.tif", pixels, extratags=place, tile=(16, 16))
    command_here("predict", "--model", "model", "--data", "new", "--output", "predicted")
    with tifffile.TiffFile("predicted/scene.tif") as predicted:
        assert [predicted.pages[0].tags[code].value for code, *_ in place] == [own[3] for own in place]
        assert (predicted.asarray() == mask).mean() > 0.97


def test_a_tiled_file_is_an_anomaly_by_its_oddest_tile_and_training_images_need_no_label(finished_run):
    write_defects()
    for path in Path("data/train/good").iterdir():
        path.rename(Path("data/train", path.name))
    fit(finished_run, "--task", "anomaly", "data.tile_size=20")
    rows = list(csv.DictReader(io.StringIO(Path("model/predictions.csv").read_text("utf-8-sig"))))
    highest = {row["file"]: 0 for row in rows}
    for row in rows:
        highest[row["file"]] = max(highest[row["file"]], float(row["anomaly_score"]))
    assert len(rows) > len(highest) == 12
    expected = 100 * roc_auc_score(["spot" in name for name in highest], list(highest.values()))
    assert results()["auroc"] == pytest.approx(expected) and results()["detected"] == 100


def test_arrays_keep_their_level_in_any_type_and_large_numbers_their_digits(finished_run):
    write_table([(1_700_000_000.5 + number, (3 * number, 0, 0)) for number in range(50)], "time")
    fit(finished_run)
    row = next(csv.DictReader(io.StringIO(Path("model/predictions.csv").read_text("utf-8-sig"))))
    assert float(row["typical_error"]) == pytest.approx(results()["mae"], abs=1e-4)

    model = dinov2_win.load_model("model")
    pixels = np.array(Image.open("data/40.png"))
    opaque = np.dstack([pixels, np.full_like(pixels[..., 0], 255)])
    forms = ["data/40.png", pixels / 255, pixels.astype("f4"), pixels.astype(int), torch.tensor(pixels), opaque]
    values = [own.value - 1_700_000_000 for form in forms for own in model.predict(form)]
    assert values == [values[0]] * len(forms) and values[0] > 25


def test_a_model_for_three_bands_is_spread_over_more(finished_run):
    for number in range(20):
        bands = np.dstack([np.array(picture(number)), np.full((40, 48, 2), 4000 * (number % 2))]).astype(np.uint16)
        Path("data", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(
            f"data/{'ab'[number % 2]}/{number}.tif", bands, photometric="minisblack", planarconfig="contig"
        )
    fit(finished_run, "student.in_chans=5")
    assert [own.label for own in dinov2_win.load_model("model").predict(["data/a/0.tif", "data/b/1.tif"])] == ["a", "b"]


def test_the_file_of_another_maker_that_a_run_started_from_is_the_baseline(photos):
    start = save_small("dinov3")
    train_here(photos, "adapted", "--init", start, "--steps", 1)
    assert Path(origin_of("adapted", read_weights("adapted"))).samefile(start)
    assert origin_of(str(start), read_weights(str(start))) is None
