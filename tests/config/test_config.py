import re

import pytest
from helpers import ROOT, tiny_config
from hypothesis import given
from hypothesis import strategies as st

from dinov2_win.config import (
    Config,
    build_config,
    dump_config,
    find_config,
    flatten,
    parse_overrides,
    read_settings,
    with_values,
)
from dinov2_win.config.loading import PRESETS
from dinov2_win.config.validation import check_image_settings
from dinov2_win.errors import UserError


def load(tmp_path, content):
    path = tmp_path / "settings.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return build_config(read_settings(path))


def preset(name):
    return build_config(read_settings(find_config(name)))


@pytest.mark.parametrize("path", sorted(PRESETS.glob("*.yaml")), ids=lambda path: path.stem)
def test_presets_are_found_from_anywhere_and_survive_a_dump(path, tmp_path):
    config = preset(path.name)
    check_image_settings(config)
    assert load(tmp_path, dump_config(config)) == config == preset(path.stem)


def test_the_papers_presets_keep_its_values():
    large, giant = preset("vitl14"), preset("vitg14")
    assert (large.total_steps, large.dino.head_bottleneck_dim, large.ibot.head_bottleneck_dim) == (625_000, 384, 256)
    assert giant == with_values(large, {"student.arch": "vit_giant2", "train.batch_size_per_gpu": 12})
    assert preset("vitl16_short") == Config()


def test_an_existing_file_wins_over_a_preset(tmp_path):
    (tmp_path / "demo.yaml").write_text("train: {seed: 5}")
    assert preset("demo.yaml").train.seed == 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_yaml_reads_as_meant_however_it_was_saved(encoding, tmp_path):
    text = (
        'optim:\r\n  base_lr: 1e-4\r\ntrain:\r\n  dataset_path: "D:\\new\\train"\r\n  output_dir: D:\\café\\ # out\r\n'
    )
    config = load(tmp_path, text.encode(encoding))
    assert (config.optim.base_lr, config.train.dataset_path, config.train.output_dir) == (
        1e-4,
        r"D:\new\train",
        "D:\\café\\",
    )


def test_no_break_spaces_from_a_web_page_are_spaces(tmp_path):
    assert load(tmp_path, "train:\n\xa0\xa0seed:\xa03").train.seed == 3


def test_the_originals_keys_are_taken(tmp_path):
    config = load(
        tmp_path,
        """
MODEL: {WEIGHTS: 'start.pth'}
compute_precision:
  grad_scaler: true
  student:
    backbone:
      sharding_strategy: FULL_SHARD
      mixed_precision: {param_dtype: bf16, reduce_dtype: fp16, buffer_dtype: fp32}
student: {block_chunks: 4, pretrained_weights: ''}
train: {saveckp_freq: 20, cache_dataset: true, output_dir: ., dataset_path: ImageNet:split=TRAIN}
optim: {lr: 0.}
""".replace("ImageNet:split=TRAIN", "'ImageNet:split=TRAIN'"),
    )
    assert (config.parallel.strategy, config.train.precision) == ("fsdp_full", "bf16")
    assert config.student.pretrained_weights == "start.pth"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  base_rl: 1", "line 2.*Did you mean optim.base_lr"),
        ("train:\n  patch_size: 14", "Did you mean student.patch_size"),
        ("train:\n  seed: many", "line 2.*train.seed"),
        ("train:\n\tseed: 1", "line 2.*tabs"),
        ("train:\n  seed: 1\n  seed: 2", "line 3.*twice"),
        ("train: {precision: half}", "Choose from auto, bf16"),
        ("optim: {base_lr: .nan}", "optim.base_lr"),
        ("train: {batch_size_per_gpu: 5, global_batch_size: 12}", "multiple"),
        ("version: 99", "Upgrade"),
        ("- a list", "line 1"),
        pytest.param("a: " + "[" * 5000, "deeply nested", id="deep"),
        pytest.param("# padding\n" * 50_000, "larger than", id="large"),
        pytest.param(
            "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)),
            "too large",
            id="aliases",
        ),
    ],
)
def test_mistakes_are_named(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


def test_a_crop_size_is_refused_with_its_neighbours():
    with pytest.raises(UserError, match="Use 84 or 98"):
        check_image_settings(with_values(preset("vits14"), {"crops.local_crops_size": 96}))


@given(st.text(st.sampled_from("ab \\/:${}&%=[]#'\"図"), min_size=1))
def test_a_path_on_the_command_line_stays_text(text):
    config = tiny_config(f"train.output_dir={text}")
    assert config.train.output_dir == with_values(config, {}).train.output_dir == text


def test_the_manual_lists_every_setting_with_its_default():
    rows = re.findall(r"(?m)^\| `([\w.]+)` \| `(.*?)` \|", (ROOT / "docs" / "configuration.md").read_text("utf-8"))
    assert sorted(key for key, _ in rows) == sorted(flatten(Config()))
    assert build_config(parse_overrides([f"{key}={value.strip(chr(39))}" for key, value in rows])) == Config()
