"""The Python functions work in a plain script and in a notebook, and leave their caller alone."""

import _thread
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TINY, metrics, run, wait_until
from PIL import Image

from dinov2_win import api

SCRIPT = """
import logging, os, signal, sys
from dinov2_win import api

def state():
    streams = (sys.stdout, sys.stdout.errors, sys.stderr)
    handlers = logging.getLogger("dinov2_win").handlers[:]
    return dict(os.environ), os.getcwd(), signal.getsignal(signal.SIGINT), streams, handlers

before = state()
embeddings = api.embed(sys.argv[1], [sys.argv[2], sys.argv[3]], patches=True, exclude=["red", "blue"], device="cpu")
assert embeddings.features.shape == (13, 32) and embeddings.patches.shape == (13, 4, 4, 32)
assert state() == before and "torch" not in sys.modules
"""


@pytest.mark.windows
def test_a_script_needs_no_main_guard_and_is_left_as_it_was(finished_run, photos, other_photos):
    Path("script.py").write_text(SCRIPT)
    assert "Wrote 13 x 4 x 4 x 32 patch features" in run(
        [sys.executable, "script.py", finished_run, photos, other_photos]
    )


def test_a_list_may_hold_files_and_pillow_images(finished_run, photos):
    path = photos / "red" / "0.jpg"
    with Image.open(path) as image:
        embeddings = api.embed(finished_run, iter([path, image]), device="cpu")
    assert embeddings.files == ["0.jpg", "1.tif"]
    np.testing.assert_allclose(*embeddings.features, atol=0.05)


def test_bad_input_raises_with_the_commands_message(photos):
    with pytest.raises(api.UserError, match=r"^The command line: there is no setting train.sead. Did you mean"):
        api.train(photos, overrides={"train.sead": 1})
    with pytest.raises(api.UserError, match="no model at 模型"):
        api.predict("模型", photos)


@pytest.mark.windows
def test_an_interrupt_saves_the_run_before_it_is_raised(photos):
    def interrupt():
        wait_until(lambda: metrics("run"))
        _thread.interrupt_main()

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        api.train(
            photos, config=TINY, output_dir="run", steps=100_000, device="cpu", overrides={"evaluation.knn_every": 0}
        )
    assert list(Path("run/checkpoints").glob("step_*/checkpoint.json"))


@pytest.mark.slow
@pytest.mark.windows
def test_the_example_notebook_runs(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", as_version=4)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    settings.source += "\nsteps = 2\nimages_per_class = 10"
    nbclient.execute(notebook, cwd=tmp_path, timeout=900)

    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert "The run is complete, after 2 steps" in printed
    assert "Prediction(file=" in printed
    assert (tmp_path / "exported" / "model.safetensors").is_file()
