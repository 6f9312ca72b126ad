"""The first steps of each start notice sums of gradients that have gone wrong."""

from unittest import mock

import pytest
from helpers import on_ranks, tiny_config

from dinov2_win.diagnostics.cards import first_gradients
from dinov2_win.distributed.gradient_sums import GradientSums
from dinov2_win.errors import RunError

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
