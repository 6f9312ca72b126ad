"""The examples of docs/extending.md work as they stand there, in a copy of the package."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from data_files import read_table
from helpers import ROOT, command_here, metrics, run, train_here, train_on_ranks

import dinov2_win

CODE = r"```\w+\n(.*?)```"


def add_examples(folder):
    """Write each example's file, and register its class."""
    manual = (ROOT / "docs" / "extending.md").read_text("utf-8")
    examples = re.findall(rf"Write\s+`(\S+)\.py`.*?{CODE}\s+Add to `(\w+)` in `(\S+)`:\s+{CODE}", manual, re.DOTALL)
    assert [table for _, _, table, _, _ in examples] == ["METHODS", "PROBES", "FAMILIES"]
    for module, code, table, registry, line in examples:
        (folder / f"{module}.py").write_text(code)
        imported = f"from {module.replace('/', '.')} import {re.search('[A-Z][A-Za-z]+', line)[0]}"
        text = (folder / registry).read_text()
        (folder / registry).write_text(re.sub(rf"(?ms)^({table}:.*?)(^[\]}}])", rf"{imported}\n\1{line}\2", text))


def check_method(photos):
    settings = ("train.method=byol", "train.global_batch_size=8", "--val-data", photos)
    for stop_at in (4, 8):
        train_on_ranks(photos, "two", *settings, "--nproc", 2, "parallel.strategy=fsdp", "--stop-at", stop_at)
    train_here(photos, "one", *settings)
    one, two = ([row["byol_loss"] for row in metrics(folder)] for folder in ("one", "two"))
    np.testing.assert_allclose(two, one, atol=1e-4)
    assert one[-1] < one[0] / 2
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(*(dinov2_win.load_backbone(own)(images) for own in ("one", "two")), atol=1e-2, rtol=0)


def check_probe(photos):
    command_here("evaluate", "centroid", "--sharpness", 2, "--weights", "one", "--data", photos, "--output-dir", "out")
    results = json.loads(Path("out/results.json").read_text())
    assert (results["top1"], results["sharpness"]) == (100, 2)
    command_here("predict", "--model", "out", "--data", photos, "--output", "labels.csv")
    assert all(row["file"].startswith(row["label"]) for row in read_table("labels.csv"))


def check_family(photos):
    images, expected = torch.load("expected.pt")
    torch.testing.assert_close(dinov2_win.load_backbone("vit")(images), expected, atol=1e-5, rtol=0)
    train_here(photos, "adapted", "--init", "vit", "--steps", 2)
    adapted = dinov2_win.load_backbone("adapted")
    assert (adapted.arch.family, adapted.norm.eps) == ("plain_vit", 1e-12)


def test_a_method_a_probe_and_a_family_plug_in(photos, tmp_path):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = ViTModel(ViTConfig(**sizes, image_size=16, patch_size=4)).eval()
    model.save_pretrained("vit")
    images = torch.randn(2, 3, 16, 16)
    torch.save((images, model(images).last_hidden_state[:, 0].detach()), "expected.pt")

    for name in ("dinov2_win", "configs"):
        shutil.copytree(ROOT / name, name)
    add_examples(tmp_path)
    search_path = os.pathsep.join(map(str, [tmp_path, ROOT / "tests"]))
    run([sys.executable, __file__, photos], env=os.environ | {"PYTHONPATH": search_path})


if __name__ == "__main__":
    for check in (check_method, check_probe, check_family):
        check(sys.argv[1])
