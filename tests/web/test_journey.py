"""From a folder to an exported model in Chromium, by clicks and keys alone."""

import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest
from helpers import class_folders, command_in_background, free_port, metrics, run, train_here, wait_until
from page_client import APP_OPTIONS, Client

from dinov2_win import jobs

# The tiny model stands in for a released one, so its crops and its heads are small too.
TINY_SIZES = ("crops.global_crops_size=16", "crops.local_crops_size=8", "dino.head_hidden_dim=32")
TINY_STEPS = ("train.batch_size_per_gpu=4", "train.global_batch_size=4", "train.log_every=1", "evaluation.knn_every=0")


@pytest.fixture(autouse=True)
def no_job_is_left():
    yield
    for job in map(jobs.Job, Path("work/.jobs").glob("*")):
        while job.is_running:
            job.stop()
            wait_until(lambda job=job: not job.is_running, 30)


@pytest.mark.slow
def test_from_a_folder_to_an_exported_model(browser, photos, other_photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    data = class_folders(tmp_path / "My images", {"red": 9, "green": 9})
    for path in photos.glob("blue/*.jpg"):
        shutil.copy(path, data / f"unsorted {path.name}")
    shutil.copy(data / "red/0.jpg", data / "red/copy.jpg")
    shutil.copytree(other_photos, tmp_path / "New images")
    train_here(other_photos, "from a terminal", "--stop-at", 4, "evaluation.knn_every=0")

    page = browser.new_page(viewport={"width": 1200, "height": 800})
    page.set_default_timeout(180_000)
    faults = []
    page.on("pageerror", faults.append)
    page.on(
        "request", lambda request: request.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(request.url)
    )

    def click(text):
        page.locator("a, button").filter(has_text=text).first.click()

    def see(text, screen):
        """Wait for a screen, and check that it fits a wide window and a narrow one."""
        page.get_by_text(text).first.wait_for()
        page.wait_for_load_state()
        for width in (380, 1200):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width, screen
            if folder := os.environ.get("DINOV2_WIN_SCREENSHOTS"):
                page.screenshot(path=f"{folder}/{screen}-{width}.png", full_page=True)

    options = (*APP_OPTIONS, *TINY_SIZES, *TINY_STEPS, "--port", free_port())
    with command_in_background("app", *options, log="app.log") as server:
        page.goto(Client.of("app.log").address)
        see("paused, 4 of 8", "home")
        click("Choose images")
        click("My images")
        see("Use this folder", "browse")
        click("Use this folder")
        see("27 images in use", "data")
        assert page.evaluate("document.querySelector('.cards img').decode().then(() => true)")

        click("Next: audit")
        see("changes nothing", "audit-empty")
        page.get_by_label("Look through").select_option(label="Your run from a terminal")
        click("Start the audit")
        see("Running.", "audit-busy")
        see("1 identical", "audit")
        page.keyboard.press("a")
        page.get_by_label("A new label").fill("blue")
        page.keyboard.press("Enter")
        page.locator("figcaption strong", has_text="blue").nth(7).wait_for()
        page.locator(".tabs").get_by_text("Near-duplicates").click()
        see("Pair 1: identical", "duplicates")
        for key in ("ArrowRight", "ArrowRight", "Space"):
            page.keyboard.press(key)
        click("Leave out")
        see("left out", "left-out")
        click("Similar")
        see("The query", "similar")

        page.get_by_role("navigation").get_by_text("Train").click()
        page.get_by_label("Start from").select_option(label="Your run from a terminal")
        page.get_by_label("Length").select_option("3000")
        see("Hold some labeled images out", "train")
        click("Start training")
        see("Loss:", "training")
        psutil.Process(server.pid).kill()
        see("Your jobs go on", "offline")
        (folder,) = Path("work").glob("*/runs/*")
        steps = len(metrics(folder))
        wait_until(lambda: len(metrics(folder)) > steps + 2)

    with command_in_background("app", *options, log="app.log"):
        page.locator("#offline").wait_for(state="hidden")
        training = page.url
        page.get_by_role("navigation").get_by_text("Train").click()
        page.locator("td, th").get_by_text("from a terminal").click()
        see("Paused", "run")
        click("Resume")
        see("Waiting", "queued")
        resumed = page.url
        page.goto(training)
        click("Save and stop")
        see("Stopped.", "stopped")
        page.goto(resumed)
        see("Done.", "resumed")
        assert len(metrics("from a terminal")) == 8

        page.goto(training)
        page.get_by_role("navigation").get_by_text("Train").click()
        for box in page.get_by_label("Compare").all():
            box.check()
        click("Compare the ticked")
        see("scores.csv", "comparison")
        page.frame_locator("iframe").get_by_text("The settings that differ").wait_for()

        click("Fit a model")
        see("Press Fit", "fit")
        page.get_by_role("button", name="Fit").click()
        see("Top-1", "model")
        model = page.url
        click("Predict on a folder")
        click("New images")
        click("Use this folder")
        see("predictions.csv", "predictions")
        assert page.locator("figcaption", has_text="blue,").count() >= 3
        page.goto(model)
        click("Export as ONNX")
        see("Copy that folder", "export")
        click("Jobs")
        see("Predictions", "jobs")

    assert faults == []
    (example,) = Path("work").glob("*/exports/*/example.py")
    assert run([sys.executable, example, other_photos / "red/0.jpg"]).strip().endswith(",red")
