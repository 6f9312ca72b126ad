"""The scripts and the installed package, as a newcomer meets them."""

import ast
import csv
import json
import os
import re
import shutil
import sys
import sysconfig
import zipfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, TINY, background, class_folders, metrics, run, wait_until
from page_client import APP_OPTIONS, Client

from dinov2_win import jobs


def run_script(name, *arguments, **options):
    """Run the .bat file of that name on Windows, and its .sh counterpart elsewhere."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= {"DINOV2_WIN_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "-1"}
    if os.name != "nt":
        script = ROOT / "scripts" / f"{name.removesuffix('_2gpu')}.sh"
        return run([script, *map(str, arguments)], env=environment, **options)

    # The line is as a user would type it, with quotes only where there is a space.
    words = [str(ROOT / "scripts" / f"{name}.bat"), *map(str, arguments)]
    line = " ".join(f'"{word}"' if " " in word else word for word in words)
    return run(line, shell=True, env=environment, **options)


@pytest.mark.slow
@pytest.mark.windows
def test_two_fsdp_ranks_train_save_resume_and_get_evaluated(tmp_path):
    data = class_folders(tmp_path / "my Bilder é 图像 & more", {"red": 6, "blue": 6})
    folder = tmp_path / "my run é 图"
    flags = ("--config", TINY, "--data", f"{data}{os.sep}", "--output-dir", folder)
    settings = ("parallel.strategy=fsdp", "train.num_workers=1")

    output = run_script("run_2gpu", *flags, *settings, "--stop-at", 3)
    assert "Fewer than two GPUs" in output
    assert "Backend: shm" in output
    assert "fsdp" in output

    assert "Resuming at step 3" in run_script("run_2gpu", *flags, *settings)
    assert len(metrics(folder)) == 8

    inputs = ("--weights", folder, "--train-data", data, "--val-data", data)
    run_script("eval_linear", *inputs, "--output-dir", "out", "--quick", "--epochs", 2)
    assert json.loads(Path("out/results.json").read_text())["top1"] == 100
    assert "required" in run_script("eval_knn", status=2)


def test_batch_files_have_windows_line_ends():
    assert not any(re.search(rb"(?<!\r)\n", path.read_bytes()) for path in ROOT.glob("scripts/*.bat"))


@pytest.mark.slow
def test_the_example_learns_under_ddp_and_fsdp():
    output = run([sys.executable, ROOT / "examples" / "distributed.py"])
    losses = [float(loss) for loss in re.findall(r"(?:DDP|FSDP2) on rank \d: loss (\S+)", output)]
    assert len(losses) == 4
    assert max(losses) < 0.01


def released_wheel(checkout):
    """Return the wheel that a release would have, which is built from the source archive."""
    run([sys.executable, "-m", "build", "--outdir", "dist", checkout])
    [wheel] = Path("dist").glob("*.whl")
    return wheel


def wheel_from_git(checkout):
    """Return the wheel that pip builds when it is given the repository."""
    for line in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        run(["git", *line.split()], cwd=checkout)
    run([sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "from git", f"git+{checkout.as_uri()}"])
    [wheel] = Path("from git").glob("*.whl")
    return wheel


def checksums(wheel):
    """Return the checksum of each file in a wheel, except for RECORD, which only lists the others."""
    with zipfile.ZipFile(wheel) as archive:
        return {file.filename: file.CRC for file in archive.infolist() if not file.filename.endswith("/RECORD")}


@pytest.mark.slow
def test_the_installed_package_trains_evaluates_and_exports(tmp_path, monkeypatch):
    """A release and the repository give the same files, so running one of them speaks for both."""
    monkeypatch.delenv("PYTHONPATH")
    shutil.copytree(ROOT, "checkout", ignore=shutil.ignore_patterns(".*", "runs", "tests", "*.egg-info", "__pycache__"))
    from_git = wheel_from_git(tmp_path / "checkout")
    package = released_wheel(tmp_path / "checkout")
    assert checksums(from_git) == checksums(package)

    run([sys.executable, "-m", "venv", "env"])
    scripts = Path(sysconfig.get_path("scripts", vars={"base": tmp_path / "env"}))
    library = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    (library / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # instead of downloading torch again
    run([scripts / "python", "-m", "pip", "install", "--no-deps", "--ignore-installed", package])
    shutil.move("checkout", "elsewhere")
    assert str(library) in run([scripts / "python", "-c", "import dinov2_win; print(dinov2_win.__file__)"])

    weights = ("--weights", "runs/demo-fashion_mnist")
    data = ("--train-data", "FashionMNIST:split=TRAIN", "--val-data", "FashionMNIST:split=TEST")
    run([scripts / "dinov2-win", "train", "--config", "demo.yaml", "--steps", "10", "evaluation.max_images=200"])
    run([scripts / "dinov2-win", "evaluate", "knn", *weights, *data, "--output-dir", "out"])
    run([scripts / "dinov2-win", "export", *weights, "--format", "hf", "--output-dir", "out"])
    assert json.loads(Path("out/results.json").read_text())["top1"] > 50
    assert Path("out/model.safetensors").exists()

    with background([scripts / "dinov2-win", "app", *APP_OPTIONS], "app.log"):
        client = Client.of("app.log")
        assert "Choose images" in client.get("/").text
        assert client.get("/static/app.js").status == 200


@pytest.mark.windows
@pytest.mark.skipif(os.name != "nt", reason="it is a batch file")
def test_start_bat_opens_the_page_whose_jobs_outlive_it(photos):
    environment = os.environ | {"DINOV2_WIN_PYTHON": sys.executable}
    with background([ROOT / "scripts" / "start.bat", *APP_OPTIONS], "app.log", env=environment) as process:
        client = Client.of("app.log")
        dataset = client.post("/datasets", path=photos).location
        wait_until(lambda: "26 images in use" in client.get(dataset).text)
        assert client.get(f"{dataset}picture", path=photos / "red" / "0.jpg").status == 200
        assert client.get(f"{dataset}picture", path=photos / ".." / "0.jpg").status == 403

        assert client.post(f"{dataset}describe").status == 303
        for own in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):  # A virtual environment's launcher takes its Python with it.
                if "app" in own.cmdline():
                    own.kill()
                    own.wait()
        with pytest.raises(ConnectionError):
            client.get("/")
    assert jobs.Job(next(Path("work/.jobs").glob("2 *"))).result().exit_code == 0


def returns_of(node):
    """Yield the `return` statements of a function itself, without those of the functions defined in it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield child
        elif not isinstance(child, ast.FunctionDef):
            yield from returns_of(child)


def test_no_test_returns_early_instead_of_skipping():
    returns = []
    for path in ROOT.glob("tests/**/test_*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
                returns += [f"{path.name}:{statement.lineno}" for statement in returns_of(node)]
    assert returns == []


@pytest.mark.windows
def test_the_readmes_four_commands_lead_from_images_to_predictions(photos, other_photos, finished_run):
    """The tiny model stands in for the released one, and trains for a few steps on crops of its size."""
    block = re.search(r"four commands.*?```text\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    stand_ins = {r"D:\labelled": photos, r"D:\new": other_photos, "dinov2_vits14": finished_run}
    commands = [[stand_ins.get(word, word) for word in line.split()[1:]] for line in block[1].splitlines()]
    assert [words[0] for words in commands] == ["describe", "train", "fit", "predict"]
    commands[1] += ["--steps", 3, "crops.global_crops_size=16", "crops.local_crops_size=8", "dino.head_hidden_dim=32"]
    commands[2] += ["--baseline", finished_run]  # Only a released model becomes the baseline by itself.
    outputs = [run_script("dinov2-win", *words) for words in commands]

    assert "95% interval" in outputs[1]
    assert re.search(r"Against .* points .*: (within noise|a real)", outputs[2])
    rows = list(csv.DictReader(Path("predicted.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 12
    assert sum(row["file"].startswith(row["label"]) for row in rows) >= 10
