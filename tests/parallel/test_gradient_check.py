"""The first steps of each start notice sums of gradients that have gone wrong."""

import weakref
from unittest import mock

import pytest
from helpers import on_ranks, tiny_config

from dinov2_win.diagnostics.cards import first_gradients
from dinov2_win.distributed.gradient_sums import GradientSums
from dinov2_win.errors import RunError
from dinov2_win.parallel.gradient_check import GradientCheck
from dinov2_win.system.hardware import release_memory

STRATEGIES = ("ddp", "fsdp_heads", "fsdp")


def with_a_torch_that_meddles(dist_ctx, photos):
    """Return each strategy's error if the last rank keeps its own gradients whenever their sum is left pending."""
    start = GradientSums.start
    meddled = []

    def start_and_overwrite(sums, out, gradients, is_hopeless=False):
        own = gradients[-len(out) :].clone()
        start(sums, out, gradients)
        if dist_ctx.rank == 1 and (sums.overlaps or is_hopeless):
            sums.wait()
            meddled.append(out.copy_(own))

    errors = {}
    for strategy in STRATEGIES:
        config = tiny_config(f"parallel.strategy={strategy}")
        expected = first_gradients(dist_ctx, config, 1, photos)
        with mock.patch.object(GradientSums, "start", start_and_overwrite):
            actual = first_gradients(dist_ctx, config, 1, photos)
        errors[strategy] = max(float((actual[name] - expected[name]).abs().max()) for name in expected)

    always = mock.patch.object(GradientSums, "start", lambda *given: start_and_overwrite(*given, is_hopeless=True))
    with always, pytest.raises(RunError, match="--nproc 1"):
        first_gradients(dist_ctx, config, 1, photos)
    return errors, bool(meddled)


def test_a_wrong_sum_is_never_applied(photos):
    right = dict.fromkeys(STRATEGIES, pytest.approx(0, abs=1e-7))
    assert on_ranks(with_a_torch_that_meddles, 2, str(photos)) == [(right, False), (right, True)]


def student_outlives_its_step(dist_ctx, photos):
    """Return whether a student that is dropped after one step, as after an overflow, keeps its memory."""
    weights = []
    watch = GradientCheck._watch_weights

    def watch_and_note(check, *given):
        weights.extend(weakref.ref(weight) for weight in check._weights.values())
        watch(check, *given)

    with mock.patch.object(GradientCheck, "_watch_weights", watch_and_note):
        first_gradients(dist_ctx, tiny_config("parallel.strategy=ddp"), 1, photos)
    release_memory(dist_ctx.device)
    return {weight() is not None for weight in weights}


def test_an_unfinished_check_does_not_keep_the_student(photos):
    assert on_ranks(student_outlives_its_step, 2, str(photos)) == [{False}, {False}]
