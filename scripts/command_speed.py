"""Time the commands on finished weights as a user runs them, beside a plain loop over transformers.

    python scripts/command_speed.py --images 1 200
    tests/cardsim/cardsim --dry --cards 4090 python scripts/command_speed.py --images 1 200 20000

Each starts with an empty cache, and is then run again. The images are JPEGs of 500 x 375 in two classes.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dinov2_win.diagnostics.suite import IMAGENET_SIZE, write_photos

MODEL = "facebook/dinov2-small"
MOST_DISTINCT = 200
PLAIN_LOOP = f"""
import sys, pathlib, numpy, torch, transformers, PIL.Image
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
processor = transformers.AutoImageProcessor.from_pretrained("{MODEL}")
model = transformers.AutoModel.from_pretrained("{MODEL}").to(device, dtype)
paths, features = sorted(pathlib.Path(sys.argv[1]).rglob("*.jpg")), []
with torch.inference_mode():
    for start in range(0, len(paths), 64):
        images = processor([PIL.Image.open(path) for path in paths[start : start + 64]], return_tensors="pt")
        features.append(model(images.pixel_values.to(device, dtype)).pooler_output.float().cpu())
numpy.save("plain.npy", torch.cat(features).numpy())
"""


def write_classes(folder: Path, photos: list[Path], count: int) -> str:
    """A few bytes after its end make each copy of a photo a file of its own."""
    for number in range(count):
        path = folder / f"class{number % 2}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photos[number % len(photos)].read_bytes() + b"%d" % number)
        os.utime(path, (1e9, 1e9))  # A file that has just changed is never cached.
    return str(folder)


def seconds_of(words: list[str]) -> float:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", nargs="+", type=int, default=[1, 200])
    parser.add_argument("--only", nargs="+", help="the names of the rows to measure")
    args = parser.parse_args()
    ours = ["-m", "dinov2_win"]
    weights = ["--weights", MODEL]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        os.environ["XDG_CACHE_HOME"] = str(Path(scratch, "cache"))
        os.chdir(scratch)
        photos = sorted(write_photos(Path("photos"), IMAGENET_SIZE, MOST_DISTINCT).iterdir())
        few = write_classes(Path("few"), photos, 20)
        seconds_of([*ours, "evaluate", "knn", *weights, "--data", few, "--output-dir", "model"])
        rows = {("export", 0): [*ours, "export", *weights, "--format", "onnx", "--output-dir", "onnx"]}
        for count in args.images:
            data = write_classes(Path(f"{count} images"), photos, count)
            rows["transformers", count] = ["-c", PLAIN_LOOP, data]
            rows["embed", count] = [*ours, "embed", *weights, "--data", data, "--output", "features.npz"]
            rows["api.embed", count] = ["-c", f"from dinov2_win import api; api.embed({MODEL!r}, {data!r})"]
            rows["predict", count] = [*ours, "predict", "--model", "model", "--data", data, "--output", "labels.csv"]
            if count >= 20:
                rows["evaluate", count] = [
                    *ours,
                    "evaluate",
                    "knn",
                    *weights,
                    "--data",
                    data,
                    "--output-dir",
                    data[:-2],
                ]

        print(f"{'Seconds':<14}{'Images':>8}{'First':>8}{'Again':>8}")
        for (name, count), words in rows.items():
            if name in (args.only or [name]):
                shutil.rmtree("cache", ignore_errors=True)
                first = seconds_of(words)
                again = "" if name in ("transformers", "export") else f"{seconds_of(words):.1f}"
                print(f"{name:<14}{count or '':>8}{first:>8.1f}{again:>8}", flush=True)


if __name__ == "__main__":
    main()
