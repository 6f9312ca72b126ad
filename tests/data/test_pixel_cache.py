"""Costly images are reduced and kept, and no state of the cache changes a pixel."""

import os
import shutil
import stat
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from data_files import described, write_dicom, write_scenes
from helpers import command_here, picture, tiny_config, wait_until
from safetensors.torch import load_file

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.cache import cached_scan
from dinov2_win.data.images import decoding, pixel_cache
from dinov2_win.data.images.decoding import Decoding
from dinov2_win.data.images.image_ref import ImageRef, Recent
from dinov2_win.data.loading.loader import Loader
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.data.transforms.boxes import random_box
from dinov2_win.data.transforms.resizing import Resolution, decode_reduced
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation.features import FeatureExtractor, Resources
from dinov2_win.evaluation.scored_data import ScoredData, ScoredSets
from dinov2_win.evaluation.segmentation import segmenters
from dinov2_win.evaluation.tasks import SegmentationTask
from dinov2_win.storage.reading import read_weights
from dinov2_win.system import disk_cache, files
from dinov2_win.system.disk_cache import DiskCache

LARGE = (1000, 800)


@pytest.fixture
def reads(monkeypatch):
    """Count every image as costly, whatever the clock says. Return the list of those that are decoded."""
    monkeypatch.setattr(pixel_cache, "_COSTLY_SECONDS", -1)
    monkeypatch.setattr(pixel_cache, "_SETTLED_SECONDS", 0)
    names = []
    read_image = decoding.read_image
    monkeypatch.setattr(decoding, "read_image", lambda ref, *rest: names.append(ref.name) or read_image(ref, *rest))
    return names


def write_large(folder, seeds=range(2), suffix="bmp"):
    folder.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        picture(seed).resize(LARGE).save(folder / f"{number}.{suffix}")
    return folder


def crops_of(folder, *settings):
    config = tiny_config(*settings)
    with Loader(open_dataset(str(folder), config.data), config, torch.device("cpu"), torch.float32, 0) as loader:
        return torch.cat([crops.flatten() for batch in loader.stream(range(2), range(1)) for crops in batch.crops])


def entries():
    return [path for path in (files.cache_folder() / "pixels").rglob("*") if path.is_file()]


@pytest.mark.parametrize("kind", ["png", "jpg", "tiles", "frames"])
def test_a_second_pass_decodes_nothing_and_has_the_same_crops(kind, reads, tmp_path):
    folder = write_large(tmp_path / "data", range(2 * (kind != "frames")), "jpg" if kind == "jpg" else "png")
    if kind == "frames":
        write_dicom(folder / "scan.dcm", np.random.default_rng(0).integers(4096, size=(3, 40, 40), dtype=np.uint16))
    settings = ["data.tile_size=600"] if kind == "tiles" else []
    expected = crops_of(folder, *settings, "data.cache_gb=0")
    assert not entries()
    assert crops_of(folder, *settings).equal(expected)
    reads.clear()
    assert crops_of(folder, *settings).equal(expected)
    assert not reads


@pytest.mark.parametrize("harm", ["deleted", "cut short", "emptied", "one bit flipped", "a file in its place"])
def test_a_damaged_cache_changes_nothing(harm, reads, tmp_path):
    folder = write_large(tmp_path / "data")
    expected = crops_of(folder)
    assert len(entries()) == 2
    for path in entries():
        content = path.read_bytes()
        flipped = content[:99] + bytes([content[99] ^ 128]) + content[100:]
        path.write_bytes({"cut short": content[:-100], "emptied": b""}.get(harm, flipped))
    if harm in ("deleted", "a file in its place"):
        shutil.rmtree(files.cache_folder() / "pixels")
    if harm == "a file in its place":
        (files.cache_folder() / "pixels").touch()
    reads.clear()
    assert crops_of(folder).equal(expected)
    assert reads


def test_other_files_and_other_settings_are_noticed(reads, tmp_path):
    folder = write_large(tmp_path / "data")
    before = crops_of(folder)
    write_large(folder, seeds=(5, 6))  # of the same size
    assert not crops_of(folder).equal(before)
    for setting in (
        "data.reduce_to=1.25",
        "data.reduce_to=2",
        "student.in_chans=1",
        "crops.global_crops_scale=[0.1,1]",
    ):
        assert crops_of(folder, setting).equal(crops_of(folder, setting, "data.cache_gb=0"))


@pytest.mark.parametrize("kind", ["linear", "knn"])
def test_a_second_scoring_of_masks_decodes_nothing_and_has_the_same_result(kind, reads, finished_run, tmp_path):
    backbone = read_weights(str(finished_run))
    manifest = described(write_scenes(tmp_path / "data"))
    task = SegmentationTask.open(manifest, ScoredSets(ScoredData("data")), Data(), 3)
    weight = torch.randn(3, backbone.arch.embed_dim, generator=torch.Generator().manual_seed(0))
    linear = segmenters.LinearSegmenter(weight, torch.zeros(3))
    head = linear if kind == "linear" else segmenters.KnnSegmenter(weight, torch.eye(3), torch.arange(3))

    def score(**settings):
        extractor = FeatureExtractor(DistContext(), backbone, Resources(), Data(**settings))
        outcome, masks = segmenters.score(extractor, head, task.val, task.legend, keeps_masks=True)
        return outcome.score, masks

    expected = score(cache_gb=0)
    assert score() == expected
    reads.clear()
    assert score() == expected
    assert not reads


@pytest.mark.parametrize("size", [(97, 41), (9, 700), (5, 6)], ids=str)
def test_a_segmenter_sees_a_view_as_it_would_the_image(size):
    for kind in (segmenters.LinearSegmenter, segmenters.KnnSegmenter):
        view = kind.view(np.asarray(picture(0, size)), 28)
        assert np.array_equal(kind.view(view, 28), view)


def test_the_pixels_of_another_file_are_not_kept_under_the_key_of_one_that_was_away(reads, tmp_path):
    folder = write_large(tmp_path / "data")
    other = write_large(tmp_path / "other", seeds=(5, 6))
    ref = ImageRef("0", str(folder / "0.bmp"))

    def swap_and_decode():
        folder.rename("away")
        other.rename(folder)
        return decoding.decode(ref, Decoding())

    pixel_cache.cached_pixels(pixel_cache.pixel_cache(tiny_config().data), [ref], None, swap_and_decode)
    assert not entries()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows keeps no time of a file's last change")
def test_a_scan_is_repeated_for_another_file_of_the_same_size_and_date():
    path = Path("a.tar")

    def write(text):
        earlier = path.stat().st_ctime_ns if path.exists() else 0
        path.write_text(text)
        wait_until(lambda: os.utime(path, (1e9, 1e9)) or path.stat().st_ctime_ns != earlier)

    write("cat")
    assert cached_scan("archives", str(path), None, path.read_text) == "cat"
    assert cached_scan("archives", str(path), None, pytest.fail) == "cat"
    write("dog")
    assert cached_scan("archives", str(path), None, path.read_text) == "dog"


def test_the_scan_of_a_file_that_was_away_is_not_kept():
    assert [cached_scan("tiles", "away.tif", None, scan) for scan in (list, dict)] == [[], {}]


def test_a_file_that_has_just_changed_has_no_key(tmp_path):
    path = tmp_path / "a.png"
    path.touch()
    ref = ImageRef("a", str(path))
    os.utime(path, (time.time() + 1,) * 2)
    assert pixel_cache.content_key([ref]) is None
    os.utime(path, (1e9, 1e9))
    assert pixel_cache.content_key([ref]) != pixel_cache.content_key([ref._replace(frame=1)])


@pytest.mark.parametrize("size", [LARGE, (6000, 100), (700, 700)], ids=str)
def test_no_crop_of_a_reduced_image_is_enlarged(size, tmp_path):
    picture(0).resize(size).save(tmp_path / "a.bmp")
    crops = [(56, 0.32), (24, 0.05)]
    height, width, _ = decode_reduced(ImageRef("a", "a.bmp"), Decoding(), Resolution.for_crops(crops, 1.25)).shape
    assert (width, height) == size if size == (700, 700) else width < 0.75 * size[0]
    assert width / height == pytest.approx(size[0] / size[1], rel=0.02)
    rng = np.random.default_rng(0)
    for side, least in crops:
        assert min(random_box(rng, width, height, (least, least)).short_side for _ in range(200)) >= 1.2 * side


@pytest.mark.parametrize("protocol", [["linear", "--epochs", 1, "--epoch-length", 2], ["segmentation", "--steps", 2]])
def test_the_probes_learn_the_same_from_the_cache(protocol, reads, finished_run, photos, tmp_path):
    data = write_scenes(tmp_path / "data") if protocol[0] == "segmentation" else photos
    arguments = ("evaluate", *protocol, "--batch-size", 4, "--weights", finished_run, "--data", data)
    counts = []
    for name, gigabytes in (("without", 0), ("filling", 1), ("reading", 1)):
        reads.clear()
        command_here(*arguments, "--output-dir", name, f"data.cache_gb={gigabytes}")
        counts.append(len(reads))
    assert counts[2] < counts[1]
    without, reading = (load_file(next(Path(name).glob("*.safetensors"))) for name in ("without", "reading"))
    torch.testing.assert_close(reading, without, rtol=0, atol=0)


def key(number):
    return f"{number:02x}" * 16


def test_a_full_cache_keeps_what_this_run_uses_and_drops_what_it_does_not(tmp_path):
    cache = DiskCache(tmp_path / "cache", limit=3500)
    for number in range(3):
        cache.put(key(number), bytes(1000))
    for path in cache.folder.glob("*/*"):
        os.utime(path, (1e9, 1e9))  # An earlier run has left them.
    assert cache.get(key(0))
    for number in range(3, 8):
        cache.put(key(number), bytes(1000))
    assert [number for number in range(8) if cache.get(key(number))] == [0, 3, 4]
    assert sys.platform == "win32" or stat.S_IMODE(cache.folder.stat().st_mode) == 0o700


def test_what_a_killed_writer_has_left_counts_and_goes(tmp_path):
    cache = DiskCache(tmp_path / "cache", limit=1500)
    left = cache.folder / "00" / "abc.12345678.partial"
    left.parent.mkdir(parents=True)
    left.write_bytes(bytes(1000))
    os.utime(left, (1e9, 1e9))
    cache.put(key(1), bytes(1000))
    assert cache.get(key(1))
    assert not left.exists()


def test_the_cache_leaves_the_last_free_space_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_LEFT_FREE_BYTES", shutil.disk_usage(tmp_path).free + 10**9)
    cache = DiskCache(tmp_path / "cache", limit=10**10)
    cache.put(key(0), bytes(1000))
    assert cache.get(key(0)) is None


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on a process's files.")
def test_a_write_that_fails_leaves_nothing(tmp_path):
    import resource

    cache = DiskCache(tmp_path / "cache", limit=10**7)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        cache.put(key(0), bytes(2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (cache.folder / "00").is_dir()
    assert not list(cache.folder.glob("*/*"))


def test_a_drive_that_has_filled_gets_its_space_back(tmp_path, monkeypatch):
    cache = DiskCache(tmp_path / "cache", limit=10**6)
    cache.put(key(0), bytes(1000))
    os.utime(next(cache.folder.glob("*/*")), (1e9, 1e9))
    monkeypatch.setattr(disk_cache, "_LEFT_FREE_BYTES", shutil.disk_usage(tmp_path).free + 10**9)
    cache.put(key(1), bytes(1000))
    assert not list(cache.folder.glob("*/*"))


def test_every_piece_of_a_costly_file_is_kept(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(pixel_cache, "_SETTLED_SECONDS", 0)
    ref = ImageRef("a", str(write_large(tmp_path / "data") / "0.bmp"))
    cache = DiskCache(tmp_path / "cache", limit=10**6)
    whole_images = Recent(1)

    def decode_whole():
        clock[0] += 1
        return np.zeros((8, 8, 3), np.uint8)

    for tile in range(4):
        pixel_cache.cached_pixels(cache, [ref], tile, lambda: whole_images.get("whole", decode_whole))
    assert clock == [1]
    assert len(list(cache.folder.glob("*/*"))) == 4
