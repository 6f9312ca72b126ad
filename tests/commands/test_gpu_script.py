"""`scripts/gpu.sh` on a rented machine, where packages are missing and every minute must leave a result."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")

# A small checkout's tests, one for each stage.
FILES = {
    "setup.cfg": "[options]\ninstall_requires =\n  pytest>=1\n  absent-package>=1",
    "pytest.ini": "[pytest]\nmarkers = cuda",
    "conftest.py": (
        "def pytest_addoption(parser):\n"
        "    parser.addoption('--require-cards', action='store_true')\n"
        "    parser.addoption('--allow-missing', action='store_true')"
    ),
    "tests/cuda/test_cuda_gradients.py": "import pytest\n@pytest.mark.cuda\ndef test_fails(): assert False",
    "tests/distributed/test_two.py": "import pytest, time\n@pytest.mark.cuda\ndef test_hangs(): time.sleep(600)",
    "tests/test_other.py": "import pytest\n@pytest.mark.cuda\ndef test_passes(): pass",
    "bin/nvidia-smi": "#!/bin/sh\necho H100, 81559, 580.1, 9.0",
}


def test_each_stage_leaves_its_result_whatever_the_others_did(tmp_path):
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("bin/nvidia-smi").chmod(0o755)
    Path("scripts").mkdir()
    script = shutil.copy(ROOT / "scripts" / "gpu.sh", "scripts")
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment["PATH"] = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    environment |= {"DINOV2_WIN_PYTHON": sys.executable, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    run([script, "--output", "my results", "--limit", "1", "two-ranks"], status=1, env=environment)
    run([script, "--output", "my results", "parity", "others"], status=1, env=environment)
    summary = Path("my results/summary.txt").read_text()
    assert "lacks: absent-package." in summary
    assert "two-ranks: FAILED at the time limit" in summary
    assert "parity: FAILED with exit code 1" in summary
    assert "others: passed" in summary
    assert "test_fails FAILED" in Path("my results/parity.log").read_text()
    assert "collected 1 item" in Path("my results/others.log").read_text()
    assert Path("my results/two-ranks.log").exists()


def test_a_missing_package_costs_only_the_tests_that_import_it():
    without_hypothesis = "import sys, pytest; sys.modules['hypothesis'] = None; sys.exit(pytest.main(sys.argv[1:]))"
    files = [ROOT / "tests" / "config" / "test_config.py", Path(__file__)]
    words = [sys.executable, "-c", without_hypothesis, "--collect-only", "-q", "-rs", "--allow-missing", *files]
    output = run(words, env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert "test_config.py needs hypothesis" in output
    assert "test_gpu_script.py::test_each_stage" in output
