"""Records what a release stored and accepted, for the tests in this folder to hold later releases to.

    python tests/stored/record_release.py CHECKOUT_OF_THE_RELEASE tests/fixtures/releases/VERSION

Each run is recorded twice: paused, and as the release itself finished it.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from safetensors.numpy import load_file, save_file

TINY = """\
student: {embed_dim: 16, depth: 2, num_heads: 2, patch_size: 4, drop_path_rate: 0.3, layerscale: 0.5}
dino: {head_n_prototypes: 32, head_hidden_dim: 16, head_bottleneck_dim: 8}
teacher: {momentum_teacher: 0.8}
optim: {base_lr: 0.01}
crops: {global_crops_size: 16, local_crops_size: 8, local_crops_number: 2}
train: {batch_size_per_gpu: 4, global_batch_size: 8, log_every: 1}
"""
SMALL_FINETUNE = (
    "crops.global_crops_size=24 crops.local_crops_size=12 train.batch_size_per_gpu=4 train.log_every=1 "
    "dino.head_n_prototypes=32 dino.head_hidden_dim=16 dino.head_bottleneck_dim=8"
)
# Each run's arguments, and the step at which it is paused. fp16 needs some steps to find its loss scale.
RUNS = {
    "scratch": ("--config tiny.yaml --data train --val-data val --steps 9 evaluation.knn_every=3", 3),
    "continued": (f"--config finetune.yaml --init scratch/paused --data train --steps 9 {SMALL_FINETUNE}", 3),
    "fp16": ("--config tiny.yaml --data train.tar --steps 30 train.precision=fp16 optim.base_lr=0.002", 22),
    "held_out": ("--config tiny.yaml --data shots --val-data shots --steps 9 evaluation.knn_every=3", 3),
    "tiles": ("--config tiny.yaml --data deep --data train.zip --exclude red --steps 9 data.tile_size=16", 3),
    "masks": ("--config tiny.yaml --data train --val-data train --val-masks masks --steps 9 evaluation.knn_every=3", 3),
}
PROBE = "linear --weights scratch/paused --train-data train --val-data val --epochs 12 --epoch-length 3 --batch-size 8"
DESCRIBE_INTERFACE = """
import importlib, inspect, json
import dinov2_win
from dinov2_win.commands import COMMANDS, request_class
from dinov2_win.commands.spelling import build_parser
from dinov2_win.config import Config, flatten
from dinov2_win.config.loading import PRESETS

def describe(action):
    flags = action.option_strings or [action.dest]
    return {"flags": flags, "nargs": action.nargs, "choices": action.choices, "required": action.required}

parsers = {name: build_parser(request_class(name)) for name in COMMANDS}
model = dinov2_win.load_backbone("scratch/paused")
methods = {name: f for name, f in vars(type(model)).items() if inspect.isfunction(f) and not name.startswith("_")}
functions = {name: getattr(dinov2_win, name) for name in dinov2_win.__all__}
print(json.dumps({
    "commands": {name: [describe(action) for action in parser._actions] for name, parser in parsers.items()},
    "settings": flatten(Config()),
    "presets": sorted(path.stem for path in PRESETS.glob("*.yaml")),
    "functions": {name: list(inspect.signature(f).parameters) for name, f in functions.items()},
    "methods": {name: list(inspect.signature(f).parameters) for name, f in methods.items()},
    "state_dict": list(model.state_dict()),
}))
"""


def command(name, arguments):
    return [sys.executable, "-m", f"dinov2_win.{name}", *arguments.split()]


def write_images():
    rng = np.random.default_rng(0)
    for split, count in (("train", 6), ("val", 3)):
        for channel, name in enumerate(("red", "green", "blue")):
            Path(split, name).mkdir(parents=True)
            for index in range(count):
                coarse = rng.integers(0, 200, (4, 5, 3)) + 50 * np.eye(3)[channel]
                image = Image.fromarray(coarse.astype(np.uint8)).resize((24, 20), Image.Resampling.BICUBIC)
                image.save(Path(split, name, f"{index}.png"))
    write_other_forms(rng)
    with tarfile.open("train.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.add("train")


def write_other_forms(rng):
    """Write what a later release may read in another way: subjects' folders, deep stacks, a zip file and masks."""
    for number, path in enumerate(sorted(Path("train").rglob("*.png"))):
        subject = Path("shots", path.parent.name, f"subject {number // 2}")
        mask = Path("masks", *path.parts[1:])
        for folder in (subject, mask.parent):
            folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, subject)
        Image.fromarray((np.asarray(Image.open(path))[..., 0] > 120).astype(np.uint8)).save(mask)
    Path("deep").mkdir()
    for level in (1, 9):
        for page in (level * rng.integers(500, 999, (2, 16, 32))).astype(np.uint16):
            tifffile.imwrite(f"deep/{level}.tif", page, append=True)
    shutil.make_archive("train", "zip", ".", "train")


def record_run(name, arguments, pause):
    arguments += " --output-dir run --device cpu"
    subprocess.run(command("train", f"{arguments} --stop-at {pause}"), check=True)
    shutil.copytree(
        "run", f"{name}/paused", ignore=shutil.ignore_patterns(".lock", ".pictures", "logs", "tensorboard", "*.html")
    )
    subprocess.run(command("train", arguments), check=True)

    checkpoint = max(Path("run/checkpoints").iterdir())
    tensors = {}
    for part in ("teacher", "student", "centre"):
        tensors |= load_file(next(checkpoint.glob(f"{part}-*")))
    save_file(tensors, f"{name}/end.safetensors")
    state = json.loads((checkpoint / "checkpoint.json").read_text())["content"]["state"]
    rows = map(json.loads, Path("run/training_metrics.json").read_text().splitlines())
    ending = {key: state[key] for key in ("step", "updates", "guard")} | {"losses": [r["total_loss"] for r in rows]}
    Path(name, "run.json").write_text(json.dumps({"arguments": arguments, "paused_at": pause, "end": ending}, indent=1))
    shutil.rmtree("run")


def record_probe():
    arguments = f"{PROBE} --output-dir scores --device cpu"
    classifiers = Path("scores/linear_classifiers.safetensors")
    with subprocess.Popen(command("evaluate", arguments)) as process:
        while not classifiers.exists():
            time.sleep(0.001)
        paused = classifiers.read_bytes()
        assert process.wait() == 0
    Path("probe").mkdir()
    Path("probe/paused.safetensors").write_bytes(paused)
    classifiers.rename("probe/end.safetensors")
    top1 = json.loads(Path("scores/results.json").read_text())["top1"]
    Path("probe/probe.json").write_text(json.dumps({"arguments": arguments, "top1": top1}, indent=1))
    shutil.rmtree("scores")


def record_exports():
    weights = "--weights scratch/paused"
    for layout in ("hub", "timm", "hf"):
        subprocess.run(command("export", f"{weights} --format {layout} --output-dir exports/{layout}"), check=True)
    subprocess.run(command("embed", f"{weights} --data val --output features.npz --device cpu"), check=True)


def record_predictors():
    data = {"knn": "--data train", "logreg": "--data train", "segmentation": "--data train --masks masks --quick"}
    Path("predictors").mkdir()
    for protocol, arguments in data.items():
        model = f"predictors/{protocol}.safetensors"
        fit = f"{protocol} --weights tiles/paused {arguments} --output-dir scores --device cpu"
        subprocess.run(command("evaluate", fit), check=True)
        next(Path("scores").glob(f"predictor_{protocol}*")).rename(model)
        shutil.rmtree("scores")
        output = f"predictors/{protocol}" + ("" if protocol == "segmentation" else ".csv")
        subprocess.run(command("predict", f"--model {model} --data deep --output {output} --device cpu"), check=True)


def main(release, destination):
    os.environ["PYTHONPATH"] = str(release)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_images()
        Path("tiny.yaml").write_text(TINY)
        for name, (arguments, pause) in RUNS.items():
            record_run(name, arguments, pause)
        record_probe()
        record_exports()
        record_predictors()
        interface = json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE_INTERFACE]))
        Path("interface.json").write_text(json.dumps(interface, indent=1))
        shutil.copytree(scratch, destination)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
