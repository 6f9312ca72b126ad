"""Files that cannot be read for now, through no fault of theirs: their drive is away, or they are online-only."""

import builtins
import errno
import os
import shutil
import types
from pathlib import Path

import pytest
from helpers import assert_identical, train_here
from run_files import SAME_BATCH

from dinov2_win.config.schema import Data
from dinov2_win.data.images import formats
from dinov2_win.data.images.image_ref import UnreadableImage
from dinov2_win.data.listing import online_only
from dinov2_win.data.loading.availability import DataUnreachable
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.errors import UserError
from dinov2_win.system import drives
from dinov2_win.training.trainer import Trainer

RECALL_ON_DATA_ACCESS = 0x400000


def write_list(path, folder):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(f"{image.absolute()}\n" for image in Path(folder).glob("*/*.jpg")))
    return path


def read_all(dataset):
    for index in range(len(dataset)):
        formats.read_header(dataset.ref(index), channels=3)


def train_through_an_outage(data, begin, end, monkeypatch):
    """Train with an outage that begins after the second step, and ends once the run waits."""
    save_if_due = Trainer._save_if_due

    def begin_after_two_steps(trainer, seconds):
        if trainer.step == 2:
            begin()
        return save_if_due(trainer, seconds)

    monkeypatch.setattr(Trainer, "_save_if_due", begin_after_two_steps)
    monkeypatch.setattr(drives, "time", types.SimpleNamespace(sleep=lambda _: end()))
    output = train_here(data, "run", SAME_BATCH, "evaluation.knn_every=0")
    assert "is back" in output
    assert "Skipping" not in output
    return output


def test_a_run_waits_for_the_drive_of_some_paths_in_a_list(photos, finished_run, monkeypatch):
    red = Path(shutil.copytree(photos, "drives"), "red")
    data = write_list("lists/all.txt", "drives")
    train_through_an_outage(data, lambda: red.rename("away"), lambda: Path("away").rename(red), monkeypatch)
    assert_identical(finished_run, "run")


def test_a_lost_folder_below_a_list_is_told_from_a_deleted_file(photos):
    shutil.copytree(photos, "drives")
    dataset = open_dataset(write_list("all.txt", "drives"))
    Path("drives/red/0.jpg").unlink()
    with pytest.raises(UnreadableImage):
        read_all(dataset)
    shutil.rmtree("drives/red")
    Path("drives/red").mkdir()
    with pytest.raises(DataUnreachable, match="red is gone"):
        read_all(dataset)


@pytest.mark.skipif(os.name == "nt", reason="Making links needs a privilege on Windows")
def test_links_to_single_files_on_a_lost_drive_are_not_blamed(photos):
    Path("data").mkdir()
    for image in Path(shutil.copytree(photos / "red", "drive")).iterdir():
        Path("data", image.name).symlink_to(image.absolute())
    dataset = open_dataset("data")
    Path("drive").rename("away")
    with pytest.raises(DataUnreachable, match="drive is gone"):
        read_all(dataset)


def test_a_drive_that_is_mounted_inside_a_folder_can_go_away_by_itself(photos, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "red")
    dataset = open_dataset(shutil.copytree(photos, "data"))
    shutil.rmtree("data/red")
    Path("data/red").mkdir()
    with pytest.raises(DataUnreachable, match="red is gone"):
        read_all(dataset)


@pytest.fixture
def cloud(monkeypatch):
    """Stand in for OneDrive: whatever lies in a folder called `red` is online-only, and opens only when online."""
    state = types.SimpleNamespace(is_online=False)
    real_open = open

    def is_in_cloud(file):
        return not isinstance(file, int) and Path(file).parent.name == "red"

    def open_if_downloadable(file, *arguments, **options):
        if is_in_cloud(file) and not state.is_online:
            raise OSError(errno.EINVAL, "Invalid argument")  # All that Python passes on of Windows' cloud errors.
        return real_open(file, *arguments, **options)

    monkeypatch.setattr(online_only, "_attributes", lambda file: RECALL_ON_DATA_ACCESS * is_in_cloud(file))
    monkeypatch.setattr(builtins, "open", open_if_downloadable)
    return state


def test_online_only_images_are_named_while_listing(photos, cloud, printed):
    for data in (str(photos), write_list("all.txt", photos)):
        with pytest.raises(UserError, match=r"online-only files, 9 in all.*Always keep on this device"):
            open_dataset(data)
    assert len(open_dataset(str(photos), Data(exclude=["red"]))) == 17
    assert "online-only" not in printed()

    cloud.is_online = True
    assert len(open_dataset(str(photos))) == 26
    assert "9 in all" in printed()


@pytest.mark.parametrize(("name", "data"), [("a.zip", "."), ("scan", "."), ("a.csv", "red/a.csv")])
def test_online_only_files_that_listing_must_read_are_named(name, data, cloud):
    Path("red").mkdir()
    Path("red", name).touch()
    with pytest.raises(UserError, match=f"{name} is an online-only file"):
        open_dataset(data)


def test_a_run_that_goes_offline_waits_for_its_online_only_images(photos, cloud, monkeypatch):
    def go(online):
        cloud.is_online = online

    go(True)
    assert "cannot be downloaded now" in train_through_an_outage(
        photos, lambda: go(False), lambda: go(True), monkeypatch
    )


@pytest.mark.windows
@pytest.mark.skipif(os.name != "nt", reason="needs Windows' file attributes")
def test_the_attributes_come_from_windows():
    Path("image.jpg").touch()
    [entry] = [entry for entry in os.scandir() if entry.name == "image.jpg"]
    assert online_only._attributes(entry) == online_only._attributes(entry.path) != 0
    assert not online_only.is_online_only(entry)
