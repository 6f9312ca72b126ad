"""Time each screen of the page on a large dataset, and measure the memory of its audit.

    python scripts/page_speed.py [--images 100000]

The images are tiny and made up, and half of them are labeled. `dinov2_vits14` sees them at 14 pixels, so its features
have their usual width. Each screen's time is that of its first visit, in the server, without its thumbnails.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from dinov2_win.web.server import create_app
from dinov2_win.web.workspace import Workspace

ADDRESS = "http://127.0.0.1:8642"


def write_images(folder: Path, count: int) -> None:
    """Write every other one into one of ten class folders."""
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / (f"class {number % 20}" if number % 2 else "") / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (14, 14, 3), np.uint8)).save(path)


def await_job(workspace: Workspace) -> None:
    """Wait for the latest job, and print its time, and the most memory that its processes held together."""
    job = workspace.jobs()[0]
    start, peak = time.perf_counter(), 0
    while job.state.is_busy:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(own.memory_info().rss for own in psutil.Process().children(recursive=True)))
        time.sleep(0.1)
    seconds = time.perf_counter() - start
    print(f"{job.title}: {job.state.error or job.state.word} in {seconds:.0f} s, {peak / 2**30:.2f} GiB")


def measure(folder: Path, count: int) -> None:
    write_images(folder / "images", count)
    workspace = Workspace(folder / "work", {"overrides": ["evaluation.image_size=14"]})
    client = create_app(workspace, "token").test_client()
    client.get("/?token=token", base_url=ADDRESS)

    def visit(target: str, **form: Any) -> str:
        start, start_of_work = time.perf_counter(), time.process_time()
        response = client.open(
            target, ADDRESS, method="POST" if form else "GET", data=form, headers={"Origin": ADDRESS}
        )
        seconds, working = time.perf_counter() - start, time.process_time() - start_of_work
        print(f"{seconds:.2f} s, {working:.2f} of them at work: {response.status_code} {'POST' * bool(form)} {target}")
        return response.location

    image = folder / "images" / "0.jpg"
    visit(f"/browse?path={image.parent}")
    dataset = visit("/datasets", path=str(image.parent))
    await_job(workspace)
    visit(dataset)
    visit(f"{dataset}audit", weights="dinov2_vits14")
    await_job(workspace)
    visit(f"{dataset}labels", image=image.as_posix(), label="new")
    lists = [f"audit?list={name}.csv" for name in ("label_next", "suspect_labels", "duplicates", "strays")]
    last_pages = [f"?page={count // 50}", f"{lists[-1]}&page={count // 50}"]
    for screen in (
        "",
        "?label=new",
        *lists,
        *last_pages,
        f"similar?path={image}",
        f"picture?path={image}",
        "train",
        "fit",
    ):
        visit(dataset + screen)
    visit(f"{dataset}labels", all_labeled="class 1", label="renamed")
    visit(dataset)
    visit(f"{dataset}audit", weights="dinov2_vits14")
    workspace.jobs()[0].job.stop()
    await_job(workspace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), parser.parse_args().images)


if __name__ == "__main__":
    main()
