"""The scripts and the installed package, as a newcomer meets them."""

import ast
import json
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import ROOT, TINY, class_folders, metrics, run


def script(name, *arguments, **options):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= {"DINOV2_WIN_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "-1"}
    if os.name != "nt":
        return run(
            [ROOT / "scripts" / f"{name.removesuffix('_2gpu')}.sh", *map(str, arguments)], env=environment, **options
        )
    # As it would be typed: quotes only where there is a space.
    line = " ".join(
        f'"{word}"' if " " in str(word) else str(word) for word in (ROOT / "scripts" / f"{name}.bat", *arguments)
    )
    return run(line, shell=True, env=environment, **options)


@pytest.mark.windows
def test_two_fsdp_ranks_train_save_resume_and_get_evaluated(tmp_path):
    data, folder = class_folders(tmp_path / "my Bilder é 图像 & more", {"red": 6, "blue": 6}), tmp_path / "my run é 图"
    arguments = (
        "--config",
        TINY,
        "--data",
        f"{data}{os.sep}",
        "--output-dir",
        folder,
        "parallel.strategy=fsdp",
        "train.num_workers=1",
    )
    first = script("run_2gpu", *arguments, "--stop-at", 3)
    assert "Fewer than two GPUs" in first and "Backend: shm" in first and "fsdp" in first
    assert "Resuming at step 3" in script("run_2gpu", *arguments)
    assert len(metrics(folder)) == 8
    script(
        "eval_linear",
        "--weights",
        folder,
        "--train-data",
        data,
        "--val-data",
        data,
        "--output-dir",
        "out",
        "--quick",
        "--epochs",
        2,
    )
    assert json.loads(Path("out/results.json").read_text())["top1"] == 100
    assert "required" in script("eval_knn", status=2)


def test_batch_files_have_windows_line_ends():
    assert not any(re.search(rb"(?<!\r)\n", path.read_bytes()) for path in ROOT.glob("scripts/*.bat"))


def test_the_example_learns_under_ddp_and_fsdp():
    found = re.findall(
        r"(?:DDP|FSDP2) on rank \d: loss (\S+)", run([sys.executable, ROOT / "examples" / "distributed.py"])
    )
    assert len(found) == 4 and max(map(float, found)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_trains_evaluates_and_exports(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    shutil.copytree(ROOT, "checkout", ignore=shutil.ignore_patterns(".*", "runs", "tests", "*.egg-info", "__pycache__"))
    if source == "wheel":
        run([sys.executable, "-m", "build", "--outdir", "dist", "checkout"])
        [package] = Path("dist").glob("*.whl")
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run(["git", *words.split()], cwd="checkout")
        package = f"git+{(tmp_path / 'checkout').as_uri()}"
    run([sys.executable, "-m", "venv", "env"])
    scripts, library = (
        Path(sysconfig.get_path(kind, vars={"base": tmp_path / "env"})) for kind in ("scripts", "purelib")
    )
    (library / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # instead of downloading torch again
    run([scripts / "python", "-m", "pip", "install", "--no-deps", "--ignore-installed", package])
    shutil.move("checkout", "elsewhere")
    assert str(library) in run([scripts / "python", "-c", "import dinov2_win; print(dinov2_win.__file__)"])
    weights = ("--weights", "runs/demo-fashion_mnist")
    data = ("--train-data", "FashionMNIST:split=TRAIN", "--val-data", "FashionMNIST:split=TEST")
    run([scripts / "dinov2-win", "train", "--config", "demo.yaml", "--steps", "10", "evaluation.max_images=200"])
    run([scripts / "dinov2-win", "evaluate", "knn", *weights, *data, "--output-dir", "out"])
    run([scripts / "dinov2-win", "export", *weights, "--format", "hf", "--output-dir", "out"])
    assert json.loads(Path("out/results.json").read_text())["top1"] > 50 and Path("out/model.safetensors").exists()


def returns_of(node):
    """The `return` statements of a function itself, without those of the functions defined in it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield child
        elif not isinstance(child, ast.FunctionDef):
            yield from returns_of(child)


def test_no_test_returns_early_instead_of_skipping():
    found = [
        f"{path.name}:{statement.lineno}"
        for path in ROOT.glob("tests/**/test_*.py")
        for function in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(function, ast.FunctionDef) and function.name.startswith("test_")
        for statement in returns_of(function)
    ]
    assert found == []
