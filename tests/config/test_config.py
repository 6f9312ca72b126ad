"""Presets, config files and overrides are read as the user meant them, and mistakes are named."""

import pytest
from helpers import tiny_config
from hypothesis import given
from hypothesis import strategies as st

from dinov2_win.config import (
    Config,
    build_config,
    dump_config,
    find_config,
    parse_overrides,
    read_settings,
    resolve,
    with_values,
)
from dinov2_win.config.loading import PRESETS
from dinov2_win.config.validation import check_image_settings, check_normalization_scale
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.errors import UserError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]


@pytest.fixture
def load_yaml(tmp_path):
    """Return a function that saves a text as a file, and builds a config from that."""

    def load(text, encoding="utf-8"):
        path = tmp_path / "settings.yaml"
        path.write_bytes(text.encode(encoding))
        return build_config(read_settings(path))

    return load


def load_preset(name):
    return build_config(read_settings(find_config(name)))


def exponential_aliases(levels):
    """Return a short YAML text in which each line stands for twice as much as the one before."""
    lines = ["a0: &a0 [x, x]"]
    lines += [f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, levels)]
    return "\n".join(lines)


@pytest.mark.parametrize("path", sorted(PRESETS.glob("*.yaml")), ids=lambda path: path.stem)
def test_presets_are_found_by_name_and_survive_a_dump(path, load_yaml):
    config = load_preset(path.name)

    check_image_settings(config)
    assert load_preset(path.stem) == config
    assert load_yaml(dump_config(config)) == config


def test_the_papers_presets_keep_its_values():
    large = load_preset("vitl14")
    assert resolve(large).total_steps == 625_000
    assert large.dino.head_bottleneck_dim == 384
    assert large.ibot.head_bottleneck_dim == 256

    assert load_preset("vitg14") == with_values(large, {"student.arch": "vit_giant2", "train.batch_size_per_gpu": 12})
    assert load_preset("vitl16_short") == Config()


def test_an_existing_file_wins_over_a_preset(tmp_path):
    (tmp_path / "demo.yaml").write_text("train: {seed: 5}")
    assert load_preset("demo.yaml").train.seed == 5


def test_a_later_layer_wins_key_by_key():
    first = parse_overrides(["train.seed=1", "train.steps=10", "data.mean=[0.1, 0.2, 0.3]", "train.passes=2"])
    second = parse_overrides(["train.seed=2", "data.mean=[0.5]", "train.passes=auto"])

    config = build_config(first, second)

    assert config.train.seed == 2
    assert config.train.steps == 10
    assert config.data.mean == [0.5]
    assert config.train.passes is None


@pytest.mark.windows
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_yaml_reads_as_typed_however_it_was_saved(encoding, load_yaml):
    lines = [
        "optim:",
        "  base_lr: 1e-4",
        "train:",
        r'  dataset_path: "D:\new\train"',
        r"  output_dir: D:\café\ # out",
        "",
    ]

    config = load_yaml("\r\n".join(lines), encoding)

    assert config.optim.base_lr == 1e-4
    assert config.train.dataset_path == r"D:\new\train"
    assert config.train.output_dir == "D:\\café\\"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("folder", ["a", "ééé", "Größe", "São João"])
def test_a_one_line_file_reads_as_typed(folder, encoding, load_yaml):
    assert load_yaml(f"train: {{output_dir: {folder}}}", encoding).train.output_dir == folder


def test_no_break_spaces_from_a_web_page_are_spaces(load_yaml):
    assert load_yaml("train:\n\xa0\xa0seed:\xa03").train.seed == 3


def test_values_are_taken_as_people_write_them(load_yaml):
    config = load_yaml("""
crops: {global_crops_scale: "(0.4, 1.0)"}
data: {mean: 0.5, exclude: masks}
train:
  precision: null
  cell_augmentation: false
  dataset_path: [a, b]
student: {channel_adaptive: false}
teacher: {channel_adaptive: false, in_chans: 3}
""")
    assert config.crops.global_crops_scale == [0.4, 1.0]
    assert Preprocessing.from_config(config).mean == [0.5] * 3
    assert (config.data.exclude, config.train.precision, config.train.dataset_path) == (["masks"], "auto", "a\nb")
    assert tiny_config("data.exclude=*_mask.png").data.exclude == ["*_mask.png"]


def test_statistics_from_0_to_255_are_refused():
    with pytest.raises(UserError, match=r"looks like 0 to 255. Write \[0.486, 0.455, 0.408\]"):
        check_normalization_scale(tiny_config("data.mean=[124,116,104]"))


def test_the_originals_keys_are_translated(load_yaml):
    config = load_yaml("""
MODEL: {WEIGHTS: 'start.pth'}
compute_precision:
  grad_scaler: true
  student:
    backbone:
      sharding_strategy: FULL_SHARD
      mixed_precision: {param_dtype: bf16, reduce_dtype: fp16, buffer_dtype: fp32}
student: {block_chunks: 4, pretrained_weights: ''}
train: {saveckp_freq: 20, cache_dataset: true, output_dir: ., dataset_path: 'ImageNet:split=TRAIN'}
optim: {lr: 0.}
""")

    assert config.parallel.strategy == "fsdp_full"
    assert config.train.precision == "bf16"
    assert config.train.teacher_block_chunks == 4
    assert config.student.pretrained_weights == "start.pth"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  base_rl: 1", "line 2.*Did you mean optim.base_lr"),
        ("train:\n  patch_size: 14", "Did you mean student.patch_size"),
        ("train:\n  seed: many", "line 2.*train.seed"),
        ("train:\n  steps: 5\n  seed: null", "line 3.*train.seed"),
        ("train:\n  seed: ???", "line 2.*Fill in a value"),
        ("train:\n  seed: ${train.steps}", "line 2.*not expanded"),
        ("train:\n  steps: 12.000", "line 2.*write 12000"),
        ("optim:\n  base_lr: 0,004", "line 2.*with a point and no comma"),
        ("crops:\n  vertical_flip: 0.5", "Did you mean augment.vertical_flip"),
        ("crops:\n  rotation: 90", "no setting crops.rotation. docs/configuration.md"),
        ("train:\n  cell_augmentation: true", "line 2.*cell_augmentation.*not supported"),
        ("student: {depth: 1e9}", "student.depth must be from 1 to 256"),
        ("student: {num_heads: 0}", "student.num_heads must be from 1"),
        ("train: {batch_size_per_gpu: 1e9}", "from 1 to 65,536"),
        ("crops: {global_crops_size: 1e9}", "from 1 to 8,192"),
        ("data:\n  mean: [0.5, half]", "line 2.*data.mean"),
        ("train:\n\tseed: 1", "line 2.*tabs"),
        ("train:\n  seed: 1\n  seed: 2", "line 3.*twice"),
        ("train: {precision: half}", "Choose from auto, bf16"),
        ("train: {log_every: 0}", "train.log_every must be above 0"),
        ("crops: {local_crops_scale: [0.5, 0.1]}", "smallest, largest"),
        ("optim: {base_lr: .nan}", "optim.base_lr"),
        ("train: {batch_size_per_gpu: 5, global_batch_size: 12}", "multiple"),
        ("version: 99", "Upgrade"),
        ("- a list", "line 1"),
        pytest.param("a: " + "[" * 5000, "deeply nested", id="deep"),
        pytest.param("# padding\n" * 50_000, "larger than", id="large"),
        pytest.param(exponential_aliases(40), "too large", id="aliases"),
    ],
)
def test_mistakes_are_named(text, message, load_yaml):
    with pytest.raises(UserError, match=message):
        load_yaml(text)


@pytest.mark.parametrize("size", [85, 97])
def test_a_wrong_crop_size_is_refused_with_the_nearest_right_ones(size):
    config = with_values(load_preset("vits14"), {"crops.local_crops_size": size})
    with pytest.raises(UserError, match="Use 84 or 98"):
        check_image_settings(config)


@given(st.text(st.sampled_from("ab \\/:${}&%=[]#'\"図"), min_size=1))
def test_a_path_on_the_command_line_stays_text(text):
    config = tiny_config(f"train.output_dir={text}")
    assert config.train.output_dir == text
    assert with_values(config, {}).train.output_dir == text
