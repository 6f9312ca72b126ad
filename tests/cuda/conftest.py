"""Fixtures for the tests that need cards."""

import pytest
import torch
from rank_pair import RankPair


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Two ranks that all tests share."""
    ranks = RankPair(lambda: tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.close()


@pytest.fixture(autouse=True)
def without_tf32():
    """A run in half precision leaves TF32 on in its process, which later comparisons in fp32 would notice."""
    yield
    torch.set_float32_matmul_precision("highest")
