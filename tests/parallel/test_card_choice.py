"""A card that would slow a command or stop it is left out, unless the user has asked for it."""

import itertools
import os
from pathlib import Path

import pytest
from helpers import ROOT, command_line, run

from dinov2_win.commands.train import most_ranks
from dinov2_win.config import build_config, find_config, parse_overrides, read_settings, resolve
from dinov2_win.diagnostics.cards import forecast_gains
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import CardsLeftOut, RunError, UserError
from dinov2_win.evaluation import card_choice
from dinov2_win.launch.options import Launch
from dinov2_win.launch.restarts import RankError, Restarts
from dinov2_win.parallel.planner.card_choice import CardChoice, LeftOpen
from dinov2_win.parallel.planner.rates import Card, Machine, highest_rate
from dinov2_win.parallel.planner.workload import Workload
from dinov2_win.system import card_speed, gpus
from dinov2_win.system.hardware import GIB


def card(tflops, gib, slot=12e9):
    return Card("card", gib * GIB, "fp16", {"fp16": tflops * 1e12}, slot)


LARGE = card(165, 23)


def choice(cards, link, *settings, preset="finetune"):
    config = build_config(read_settings(find_config(preset)), parse_overrides(["train.steps=1", *settings]))
    work = Workload(resolve(config, ranks=len(cards)), len(cards))
    return CardChoice(Machine(cards, link), work, "fp16", LeftOpen.of(config))


@pytest.mark.parametrize(
    ("cards", "link", "left_out"),
    [
        ([LARGE, LARGE], 3e9, []),
        ([LARGE, card(80, 15)], 12e9, []),
        ([card(10, 11), LARGE], 12e9, [0]),
        ([LARGE, card(165, 1)], 12e9, [1]),
        ([LARGE, LARGE], 0.1e9, [1]),
        ([LARGE, card(165, 23, slot=0.1e9), LARGE], 0.1e9, [1]),
    ],
    ids=["four lanes", "half as fast", "slow", "small", "a mining riser", "one of three on a riser"],
)
def test_only_a_card_that_does_harm_is_left_out(cards, link, left_out):
    assert choice(cards, link, "student.arch=vit_base").ranks_to_leave_out() == left_out


def test_cards_that_only_together_hold_the_model_stay():
    together = choice([card(50, 7.5)] * 2, 0.1e9, preset="vitl14")
    assert together.ranks_to_leave_out() == []
    assert together.gain() is None


def test_the_forecast_gain_falls_with_the_link():
    gains = [choice([LARGE, LARGE], link, preset="vitl14").gain() for link in (12e9, 3e9, 1.5e9)]
    assert 2.05 > gains[0] > gains[1] > 1.5 > gains[2]


@pytest.mark.parametrize("first", range(13))
@pytest.mark.parametrize(("delay", "timings"), [(0.04, 3), (0.04, 6), (0.5, 2)])
def test_a_passing_delay_is_not_taken_for_a_slow_link(first, delay, timings):
    calls = itertools.count()
    delayed = range(first, first + timings)
    assert highest_rate(lambda length: length / 1e9 + delay * (next(calls) in delayed)) == pytest.approx(1e9)


def test_a_slow_link_is_measured_with_short_sums():
    lengths = []
    assert highest_rate(lambda length: lengths.append(length) or length / 5e6) == pytest.approx(5e6)
    assert max(lengths) == 1 << 20


def test_a_passing_delay_is_not_taken_for_a_slow_card():
    small = itertools.chain([0.05] * 3, itertools.repeat(0.001))
    assert card_speed.rate_of([(1, lambda: next(small)), (100, lambda: 0.02), (800, pytest.fail)]) == 100 / 0.02


def test_the_owner_of_one_card_learns_what_a_second_would_gain():
    good_slot, poor_slot = forecast_gains(Machine([LARGE], 12e9), "fp16")
    assert "PCIe 4.0 x8" in good_slot
    assert "PCIe 3.0 x4" in poor_slot
    assert "ViT-L 2.0 times" in good_slot


@pytest.mark.parametrize("preset", ["finetune", "lora", "highres", "distill"])
def test_a_preset_for_adapting_has_the_same_step_on_one_two_and_four_cards(preset):
    train = build_config(read_settings(find_config(preset))).train
    assert train.global_batch_size % (4 * train.batch_size_per_gpu) == 0


@pytest.fixture
def display_card_first(monkeypatch):
    cards = (gpus.GPU("GT 1030", 2048, "581.1", 6.1), gpus.GPU("RTX 5090", 32607, "581.1", 12.0))
    monkeypatch.setattr(gpus, "find_gpus", lambda: cards)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")


@pytest.mark.parametrize("error", [CardsLeftOut("it would crawl", [0]), RankError("no kernel image is available", 0)])
def test_the_launcher_goes_on_without_such_a_card(error, display_card_first, printed):
    restarts = Restarts(Launch(ranks=2, chooses_cards=True, chooses_ranks=True), resumes=True)
    restarts.after(error)
    assert (restarts.options.ranks, os.environ["CUDA_VISIBLE_DEVICES"]) == (1, "1")
    assert "card 0 (GT 1030)" in printed()


def test_a_later_job_of_the_command_starts_no_rank_for_a_card_that_was_left_out(display_card_first):
    options = Launch(ranks=2, chooses_cards=True, chooses_ranks=True)
    Restarts(options, resumes=True).after(CardsLeftOut("it would crawl", [0]))
    assert Restarts(options, resumes=False).options.ranks == 1


def test_a_single_rank_gets_the_larger_card(display_card_first):
    Restarts(Launch(ranks=1, chooses_cards=True), resumes=True)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "1,0"


def test_a_card_that_was_asked_for_stays(display_card_first):
    restarts = Restarts(Launch(ranks=2, chooses_cards=True), resumes=True)
    assert not restarts.options.connection.may_leave_out_cards
    with pytest.raises(RankError):
        restarts.after(RankError("no kernel image is available", 0))


@pytest.mark.parametrize(
    ("error", "times"),
    [
        (RankError("CUDA error: unspecified launch failure", 1), 1),
        (RankError("CUDA out of memory", 1), 2),
        (RankError("KeyError", 1), 0),
        (UserError("CUDA out of memory"), 0),
    ],
)
def test_a_run_resumes_by_itself_after_what_may_pass(error, times):
    restarts = Restarts(Launch(ranks=2), resumes=True)
    for _ in range(times):
        restarts.after(error)
    with pytest.raises(RunError):
        restarts.after(error)


@pytest.mark.dry_run
def test_a_run_leaves_out_a_card_that_is_nearly_full_and_one_that_torch_lacks():
    cards = "1030:2:6.1:1:48,4090,small:1:8.6:20:200"
    simulator = [ROOT / "tests" / "cardsim" / "cardsim", "--dry", "--cards", cards]
    arguments = ("--config", "finetune", "--data", "FashionMNIST:split=TEST", "--steps", 1, "--output-dir", "run")
    output = run([*simulator, *command_line("train", *arguments, "train.num_workers=0", "evaluation.knn_every=0")])
    assert "Leaving out card 0" in output
    assert "Leaving out card 2" in output
    assert "Devices: Simulated 4090." in output
    assert Path("run/checkpoints/step_0000001").is_dir()


def left_out_by(review, *arguments):
    try:
        review(*arguments)
    except CardsLeftOut as error:
        return error.ranks
    return []


@pytest.mark.parametrize(
    ("tflops", "left_out"), [([50, 50], []), ([50, 25], []), ([1, 25], [0]), ([50, 10, 45], [1]), ([2, 80, 1], [0, 2])]
)
def test_features_are_computed_without_a_card_that_would_set_a_slow_pace(tflops, left_out):
    assert left_out_by(card_choice.leave_out_slow_cards, tflops) == left_out


def test_features_are_computed_without_a_card_that_lacks_the_memory_of_the_others():
    assert left_out_by(card_choice.review_cards, DistContext(), [11 * GIB, 0]) == [1]
    assert left_out_by(card_choice.review_cards, DistContext(), [0, 0]) == []
    assert left_out_by(card_choice.leave_out_smallest_card, [GIB, 11 * GIB, 7 * GIB]) == [0]
    assert left_out_by(card_choice.leave_out_smallest_card, [10 * GIB, 11 * GIB]) == []


@pytest.mark.dry_run
def test_embed_leaves_out_a_busy_display_card(finished_run, photos):
    simulator = [ROOT / "tests" / "cardsim" / "cardsim", "--cards", "3060,T400:2:7.5:1:80"]
    arguments = ("--weights", finished_run, "--data", photos, "--output", "a.npz", "train.num_workers=0")
    output = run([*simulator, *command_line("embed", *arguments)], env=os.environ | {"CARDSIM_HELD_GIB": "0,1.5"})
    assert "Leaving out card 1" in output
    assert Path("a.npz").is_file()


def test_a_paused_run_has_work_for_as_many_cards_as_its_own_batch_gives():
    config = build_config(read_settings(find_config("finetune")), parse_overrides(["train.batch_size_per_gpu=128"]))
    paused = {"settings": {"settled": {"train.global_batch_size": 256}}}
    assert (most_ranks(config, None, nodes=1), most_ranks(config, paused, nodes=1)) == (1, 2)
