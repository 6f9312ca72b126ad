"""`train` on two cards learns what it learns on the CPU, whatever the strategy, precision and signals."""

import pytest
from helpers import metrics, train, train_here
from updates import assert_follows

pytestmark = pytest.mark.cuda

EVEN = "train.global_batch_size=16"  # each rank has two micro-batches
UNEVEN = "train.global_batch_size=12"  # one rank accumulates two, and the other takes one
ON_CARDS = ("--device", "cuda")


@pytest.fixture(scope="module")
def cpu_run(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    train_here(photos, folder, EVEN, "evaluation.knn_every=0")
    return folder


@pytest.mark.parametrize(
    ("strategy", "precision", "workers", "activation_checkpointing", "images_per_forward"),
    [
        ("ddp", "fp32", 0, False, 3),
        ("ddp", "fp16", 1, True, 8),
        ("fsdp_heads", "fp16", 0, False, 4),
        ("fsdp_heads", "bf16", 0, True, 8),
        ("fsdp", "fp32", 0, True, 8),
        ("fsdp", "fp16", 1, False, 3),
        ("fsdp_full", "bf16", 0, True, 3),
        ("fsdp_full", "fp16", 0, False, 8),
    ],
)
def test_two_cards_follow_the_cpu_across_a_resume(
    strategy, precision, workers, activation_checkpointing, images_per_forward, pair, photos, cpu_run, tmp_path
):
    """The first half of each run signals on the host, and the second half on the stream."""
    run = tmp_path / "run"
    settings = (
        "evaluation.knn_every=0",
        f"parallel.strategy={strategy}",
        f"train.precision={precision}",
        f"train.activation_checkpointing={activation_checkpointing}",
        f"train.images_per_forward={images_per_forward}",  # a micro-batch has 4
    )
    arguments = (photos, run, EVEN, *ON_CARDS, *settings)

    first_half = ("parallel.stream_signals=false", f"train.num_workers={workers}", "--stop-at", 4)
    output = pair.call(train_here, *arguments, *first_half)[0]
    assert f"Using {precision}, {strategy}," in output
    assert "packed attention" in output
    assert f"{workers} loader workers" in output

    second_half = ("parallel.stream_signals=true", "train.num_workers=0")
    assert "Resuming at step 4" in pair.call(train_here, *arguments, *second_half)[0]
    assert_follows(run, cpu_run, precision)


@pytest.mark.parametrize("strategy", ["fsdp_heads", "fsdp"])
def test_an_uneven_split_and_knn_equal_the_cpus(strategy, pair, photos, other_photos, finished_run, tmp_path):
    run = tmp_path / "run"
    settings = ("train.precision=fp32", f"parallel.strategy={strategy}", "train.num_workers=0")
    pair.call(train_here, photos, run, UNEVEN, *ON_CARDS, *settings, "--val-data", other_photos)
    assert_follows(run, finished_run, "fp32")
    assert metrics(run)[-1]["knn_top1"] == metrics(finished_run)[-1]["knn_top1"]


def test_launched_ranks_may_share_a_card_and_one_card_resumes_their_run(photos, finished_run):
    settings = (UNEVEN, *ON_CARDS, "train.precision=fp32", "train.num_workers=0")
    train(photos, "run", *settings, "--nproc", 3, "parallel.strategy=fsdp_full", "--stop-at", 4)
    assert "Resuming at step 4" in train_here(photos, "run", *settings, "--nproc", 1)
    assert_follows("run", finished_run, "fp32")
