"""What set-up installs, and the Pythons that it starts from."""

import configparser
import functools
import http.server
import importlib.util
import os
import shutil
import sys
import sysconfig
import threading
import zipfile
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, metrics, run, train_arguments
from packaging.requirements import Requirement

from dinov2_win.system.versions import TESTED_TORCH

BOOTSTRAP = ROOT / "scripts" / "bootstrap.py"


def torch_steps(python, index):
    """Return the commands with which set-up installs torch from `index`."""
    spec = importlib.util.spec_from_file_location("bootstrap", BOOTSTRAP)
    bootstrap = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bootstrap)
    return bootstrap.torch_steps(str(python), index)


def conda_dependencies():
    """Return what environment.yml asks of conda, and the lines that it gives to pip."""
    *packages, section = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    return packages, section["pip"]


def test_every_set_up_asks_for_the_tested_torch():
    assert TESTED_TORCH in torch_steps("python", None)[-1]

    _, pip_lines = conda_dependencies()
    [requirements_file] = [line.removeprefix("-r ") for line in pip_lines if line.startswith("-r ")]
    assert (ROOT / requirements_file).read_text().strip() == TESTED_TORCH


def test_the_oldest_tested_torch_is_the_oldest_that_the_package_takes():
    package = configparser.ConfigParser()
    package.read(ROOT / "setup.cfg")
    oldest, _ = TESTED_TORCH.split(",")
    assert oldest in package["options"]["install_requires"].split()


def test_a_32_bit_python_is_refused():
    program = f"import runpy, sys; sys.maxsize = 2**31 - 1; runpy.run_path({str(BOOTSTRAP)!r})"
    assert "32-bit" in run([sys.executable, "-c", program], status=1)


def publish(index, name, version, requires=()):
    """Add an empty wheel to a package index, with its metadata beside it as on PyTorch's (PEP 658)."""
    folder = index / name.replace("_", "-")
    folder.mkdir(parents=True, exist_ok=True)
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    metadata += "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    file = f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(folder / file, "w") as wheel:
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", metadata)
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{name}-{version}.dist-info/RECORD", "")
    (folder / f"{file}.metadata").write_text(metadata)
    with open(folder / "index.html", "a") as page:
        page.write(f'<a href="{file}" data-dist-info-metadata="true">{file}</a>\n')


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="that pip came with Python 3.11")
def test_set_up_gets_the_tested_torch_from_an_old_pip(tmp_path):
    [too_new] = (rule.version for rule in Requirement(TESTED_TORCH).specifier if rule.operator == "<")
    for version in ("2.11.0", "2.12.0", too_new):
        publish(tmp_path / "index", "torch", version, ["typing-extensions"])
    publish(tmp_path / "index", "torchvision", "1.0", ["torch"])
    publish(tmp_path / "index", "typing_extensions", "4.0")

    run([sys.executable, "-m", "venv", "env"])
    python = Path(sysconfig.get_path("scripts", vars={"base": tmp_path / "env"}), "python")
    run([python, "-m", "pip", "install", "pip==23.1.2"])
    only_that_index = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    only_that_index["PIP_CONFIG_FILE"] = os.devnull

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            upgrade_pip, install_torch = torch_steps(python, f"http://127.0.0.1:{server.server_port}")
            assert "inconsistent Name" in run(install_torch, status=1, env=only_that_index)
            run(upgrade_pip)
            assert "torch-2.12.0" in run(install_torch, env=only_that_index).splitlines()[-1]
        finally:
            server.shutdown()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_two_ranks_with_workers_train_in_the_conda_environment(photos, tmp_path):
    packages, pip_lines = conda_dependencies()
    if f"python={sysconfig.get_python_version()}" not in packages:
        pytest.skip("conda's Python borrows this one's packages, so their versions must match")
    run(["micromamba", "create", "-qy", "-p", tmp_path / "env", "--override-channels", "-c", "conda-forge", *packages])
    python = tmp_path / "env" / ("python.exe" if os.name == "nt" else "bin/python")
    library = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    (library / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # instead of downloading torch again

    shutil.copytree(ROOT, "checkout", ignore=shutil.ignore_patterns(".*", "runs", "tests", "*.egg-info", "__pycache__"))
    Path("checkout/requirements.txt").write_text("\n".join(pip_lines))  # as conda does
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run([python, "-m", "pip", "install", "-r", "requirements.txt"], cwd="checkout", env=environment)

    arguments = train_arguments(photos, "run", "--nproc", "2", "train.num_workers=1")
    output = run([python, "-m", "dinov2_win", "train", *arguments], env=environment)
    assert "Backend: shm" in output
    assert len(metrics("run")) == 8
