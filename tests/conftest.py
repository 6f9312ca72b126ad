"""The fixtures that all tests share, and the rules for tests that need a GPU."""

import compileall
import gc
import importlib.util
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path

import pytest
from helpers import ROOT, class_folders, train_here

from dinov2_win.system import logs

if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
    settings.load_profile("quick")

# Tests run side by side, and start processes of their own.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
HF_HOME = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
# The card simulator is compiled once, although each test has a cache folder of its own.
os.environ.setdefault("CARDSIM_CACHE", os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "~/.cache") + "/cardsim"))
os.environ.setdefault("CARDSIM_PYTHON", sys.executable)
# Where Python is told to write no bytecode, every process that a test starts would compile the package again.
compileall.compile_dir(ROOT / "dinov2_win", quiet=2)
# A shell's background job ignores Ctrl+C, and the programs that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--require-cards", action="store_true", help="without a card, fail CUDA tests instead of skipping")
    parser.addoption("--allow-missing", action="store_true", help="skip the test files that import a missing package")


class ModuleWithOptionalImports(pytest.Module):
    """A test file that is skipped if the tests' own code imports a missing package. The product's must all be there."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and not cause.name.startswith("dinov2_win"):
                importer = Path(traceback.extract_tb(cause.__traceback__)[-1].filename)
                if importer.is_relative_to(ROOT / "tests"):
                    pytest.skip(f"{self.path.name} needs {cause.name}")
            raise


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.getoption("--allow-missing"):
        return ModuleWithOptionalImports.from_parent(parent, path=module_path)
    return None


def pytest_collection_finish():
    """Spare every later garbage collection, and the exit, a walk through all that the test modules have imported."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    """Skip the tests whose markers ask for a simulator or a card that is not here."""
    if item.get_closest_marker("dry_run") or item.get_closest_marker("simulator"):
        if sys.platform != "linux":
            pytest.skip("the card simulator needs Linux")
    elif item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            if item.config.getoption("--require-cards"):
                pytest.fail(f"torch {torch.__version__} sees no card")
            pytest.skip("no NVIDIA card")


@pytest.fixture(autouse=True)
def no_findings():
    """On simulated cards, fail the test during which the simulator found a fault, such as a race."""
    folder = os.environ.get("CARDSIM_OUT")

    def findings():
        if not folder:
            return []
        path = Path(folder, "findings")
        return path.read_text().splitlines() if path.exists() else []

    earlier = len(findings())
    yield
    assert findings()[earlier:] == []


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """Keep every test from writing to the checkout or to the user's cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=program, chromium_sandbox=os.getuid() != 0 and "CI" not in os.environ
        )


@pytest.fixture
def printed(capsys):
    """Return a function that gives what has been logged since its last call."""
    logs.start_logging()
    return lambda: capsys.readouterr().out


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Return a folder of 26 images in three classes."""
    return class_folders(tmp_path_factory.mktemp("photos"), {"red": 9, "green": 9, "blue": 8})


@pytest.fixture(scope="session")
def other_photos(tmp_path_factory):
    """Return a folder of 12 other images in the same classes."""
    return class_folders(tmp_path_factory.mktemp("other"), {"red": 4, "green": 4, "blue": 4}, seed=1)


@pytest.fixture(scope="session")
def finished_run(photos, other_photos, tmp_path_factory):
    """Return the folder of an uninterrupted run on one rank: eight steps of three micro-batches."""
    folder = tmp_path_factory.mktemp("run")
    train_here(photos, folder, "--val-data", other_photos, "train.global_batch_size=12", "evaluation.knn_every=4")
    return folder
