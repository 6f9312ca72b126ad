"""Features are kept by weights, preprocessing and file."""

import dataclasses
import os
import shutil
import time

import numpy as np
import pytest
import torch
from helpers import class_folders, on_ranks, picture

from dinov2_win.config.schema import Data
from dinov2_win.data.images import pixel_cache
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation.feature_cache import FeatureCache
from dinov2_win.evaluation.features import FeatureExtractor, Resources
from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.storage.reading import read_weights
from dinov2_win.system import disk_cache, files


@pytest.fixture
def folder(tmp_path):
    return class_folders(tmp_path / "data", {"red": 12, "green": 12})


def extract(dist_ctx, backbone, folder, indices=None, kind=FeatureKind.CLASS_TOKEN, **settings):
    """Return the features, and the number of images that this rank has read for them."""
    extractor = FeatureExtractor(dist_ctx, backbone, Resources(batch_size=5, caches_features=True), Data(**settings))
    read = []
    job = extractor.job
    extractor.job = lambda dataset, own: read.extend(own) or job(dataset, own)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pixel_cache, "_SETTLED_SECONDS", 0)
        return extractor.features(open_dataset(str(folder)), indices, kind), len(read)


def assert_right(backbone, folder, computed, kind=FeatureKind.CLASS_TOKEN):
    features, count = extract(DistContext(), backbone, folder, kind=kind)
    assert count == computed
    torch.testing.assert_close(features, extract(DistContext(), backbone, folder, kind=kind, cache_gb=0)[0])


def test_only_new_changed_and_corrupt_images_are_read_again(finished_run, folder):
    backbone = read_weights(str(finished_run))
    extract(DistContext(), backbone, folder, np.arange(2, 22))
    assert_right(backbone, folder, computed=4)
    assert_right(backbone, folder, computed=0)
    picture(99).save(folder / "red" / "3.jpg")
    (folder / "red" / "4.jpg").write_bytes(b"\xff\xd8 and no more")
    assert_right(backbone, folder, computed=2)
    assert_right(backbone, folder, computed=1)


def test_a_file_that_is_replaced_after_its_reading_does_not_get_the_old_features(finished_run, folder, monkeypatch):
    backbone = read_weights(str(finished_run))
    picture(99).save("new.jpg")
    os.utime("new.jpg", (1e9, 1e9))
    stream = FeatureExtractor.stream

    def read_and_replace(*arguments, **options):
        batches = list(stream(*arguments, **options))
        shutil.copy2("new.jpg", folder / "red" / "3.jpg")
        yield from batches

    with monkeypatch.context() as patch:
        patch.setattr(FeatureExtractor, "stream", read_and_replace)
        extract(DistContext(), backbone, folder)
    assert_right(backbone, folder, computed=1)


def test_other_weights_views_and_kinds_have_their_own(finished_run, folder):
    backbone = read_weights(str(finished_run))
    assert_right(backbone, folder, computed=24)
    assert_right(backbone, folder, computed=24, kind=FeatureKind.PROBE)
    for other in (
        backbone.with_eval_size(None, crop_fraction=0.5),
        dataclasses.replace(backbone, tensors=backbone.tensors | {"norm.bias": backbone.tensors["norm.bias"] + 1}),
        dataclasses.replace(backbone, arch=dataclasses.replace(backbone.arch, num_heads=1)),
    ):
        assert_right(other, folder, computed=24)


@pytest.mark.parametrize("harm", ["deleted", "overwritten", "one value changed"])
def test_a_damaged_cache_is_filled_again(harm, finished_run, folder):
    backbone = read_weights(str(finished_run))
    features, _ = extract(DistContext(), backbone, folder)
    (database,) = (files.cache_folder() / "features").iterdir()
    value = features.values[0, :4].numpy().tobytes()
    database.write_bytes(database.read_bytes().replace(value, bytes(16)) if harm == "one value changed" else b"x" * 999)
    if harm == "deleted":
        shutil.rmtree(files.cache_folder())
    assert_right(backbone, folder, computed=1 if harm == "one value changed" else 24)
    assert_right(backbone, folder, computed=0)


def test_the_limit_holds(finished_run, folder):
    extract(DistContext(), read_weights(str(finished_run)), folder, cache_gb=1e-6)
    assert not list(files.cache_folder().glob("features/*"))


def test_ranks_share_what_is_known_and_divide_the_rest(finished_run, folder):
    backbone = read_weights(str(finished_run))
    extract(DistContext(), backbone, folder, np.arange(16))
    expected, _ = extract(DistContext(), backbone, folder, cache_gb=0)
    (first, first_count), (second, second_count) = on_ranks(extract, 2, backbone, folder)
    torch.testing.assert_close((first, second), (expected, expected))
    assert (first_count, second_count) == (5, 3)


def test_a_full_cache_trades_the_rows_of_earlier_commands_for_new_ones(finished_run, monkeypatch):
    backbone = read_weights(str(finished_run))
    values, digests = np.ones((4, 8), np.float32), np.ones(4, np.int64)
    FeatureCache(backbone, None, Data()).store("abcd", values, digests)
    monkeypatch.setattr(disk_cache, "STARTED", time.time() + 0.05)
    time.sleep(0.1)

    full = FeatureCache(backbone, None, Data(cache_gb=1e-6))
    full.fill("a", values[:1], digests[:1])
    full.store("efgh", values, digests)
    found = np.zeros(8, np.int64)
    full.fill("abcdefgh", np.zeros((8, 8), np.float32), found)
    assert found.tolist() == [1, 0, 0, 0, 1, 1, 1, 0]
