"""What is derived from the schema: the resume policies, the resolved config and the manual's tables."""

import re
import runpy

import pytest
from helpers import ROOT

from dinov2_win.config import (
    Config,
    OnResume,
    ResolvedConfig,
    build_config,
    defaults,
    flatten,
    keys_with,
    parse_overrides,
    resolve,
    with_values,
)

MANUAL = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")


def config_with(*overrides):
    return build_config(parse_overrides(overrides))


def test_settings_that_shape_the_result_are_fixed():
    method_sections = ("student.", "teacher.", "dino.", "ibot.", "optim.", "crops.")
    method_keys = {key for key in defaults() if key.startswith(method_sections)}
    assert method_keys | {"train.seed", "train.global_batch_size", "data.mean"} <= keys_with(OnResume.FIXED)
    assert "train.precision" in keys_with(OnResume.FREE)
    assert "train.dataset_path" in keys_with(OnResume.LOCAL)
    assert keys_with(*OnResume) == set(defaults())


def test_only_a_resolved_config_knows_its_step_and_length():
    asked = config_with("train.batch_size_per_gpu=8")
    resolved = resolve(asked, ranks=3)

    assert resolved.global_batch == 24
    assert resolved.micro_batches == 3
    assert resolved.total_steps == 125_000
    assert asked.train.global_batch_size is None
    assert not hasattr(asked, "global_batch")


@pytest.mark.parametrize(("dataset_size", "steps"), [(1, 5), (33, 9), (10_000, 100)])
def test_passes_become_steps_within_their_limits(dataset_size, steps):
    config = config_with("train.batch_size_per_gpu=4", "train.passes=2", "train.steps_min_max=[5, 100]")
    assert resolve(config, ranks=2, dataset_size=dataset_size).total_steps == steps


def test_resolving_again_changes_nothing():
    resolved = resolve(config_with("train.passes=2"), ranks=2, dataset_size=1000)
    assert resolve(resolved, ranks=4, dataset_size=50) == resolved


def test_a_changed_copy_keeps_its_type():
    assert type(with_values(Config(), {"train.seed": 1})) is Config
    assert type(with_values(resolve(Config()), {"train.seed": 1})) is ResolvedConfig


def test_the_manuals_tables_are_current():
    script = runpy.run_path(str(ROOT / "scripts" / "settings_manual.py"))
    assert script["with_current_tables"](MANUAL) == MANUAL, "Run `python scripts/settings_manual.py`."


def test_the_manual_lists_every_setting_with_its_default():
    rows = re.findall(r"(?m)^\| `([\w.]+)` \| `(.*?)` \|", MANUAL)
    assert sorted(key for key, _ in rows) == sorted(flatten(Config()))

    overrides = [key + "=" + default.strip("'") for key, default in rows]
    assert config_with(*overrides) == Config()
