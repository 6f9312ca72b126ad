"""What set-up installs, and the Pythons that it starts from."""

import configparser
import functools
import http.server
import importlib.metadata
import importlib.util
import os
import shutil
import ssl
import sys
import sysconfig
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from helpers import ROOT, metrics, run, train_arguments
from packaging.requirements import Requirement

from dinov2_win.errors import UserError
from dinov2_win.system import gpus, triton_windows
from dinov2_win.system.versions import TESTED_TORCH

BOOTSTRAP = ROOT / "scripts" / "bootstrap.py"


def load_bootstrap():
    spec = importlib.util.spec_from_file_location("bootstrap", BOOTSTRAP)
    bootstrap = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bootstrap)
    return bootstrap


def conda_dependencies():
    """Return what environment.yml asks of conda, and the lines that it gives to pip."""
    *packages, section = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    return packages, section["pip"]


def test_every_set_up_asks_for_the_tested_torch():
    assert TESTED_TORCH in load_bootstrap().torch_step("python", None)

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
            bootstrap = load_bootstrap()
            install_torch = bootstrap.torch_step(str(python), f"http://127.0.0.1:{server.server_port}")
            assert "inconsistent Name" in run(install_torch, status=1, env=only_that_index)
            bootstrap.upgrade_pip(str(python))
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


CARDS = (gpus.GPU("NVIDIA GeForce RTX 4090", 24564, "581.15", 8.9),)
BUILD_WITH_BACKEND_PY = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.fixture(scope="module")
def empty_environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty") / ".venv"
    run([sys.executable, "-m", "venv", folder])
    return folder


class Desktop:
    """A checkout on Windows with a card. Its .venv is real, and its pip sees only the wheels in one local folder."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self.python = root / ".venv" / "Scripts" / "python.exe"
        self.library = Path(sysconfig.get_path("purelib", vars={"base": root / ".venv"}))
        if os.name != "nt":
            self.python.parent.mkdir()
            self.python.symlink_to(root / ".venv" / "bin" / "python")

        self.bootstrap = load_bootstrap()
        self.bootstrap.ROOT = root
        self.bootstrap.windows = SimpleNamespace(WINDOWS=True)
        monkeypatch.setattr(gpus, "find_gpus", lambda: CARDS)
        monkeypatch.setattr(gpus, "torch_index", lambda cards: None)

        self.index = root / "index"
        for version in ("3.6.0.post26", "3.7.1.post27", "3.8.0.post28", "3.8.0.post29"):
            publish(self.index, "triton_windows", version, ["torch>=2.16"])  # which must not replace an older torch
        publish(self.index, "torch", "2.16.0")
        publish(self.index, "torchvision", "1.0")
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_NO_INDEX", "1")
        monkeypatch.setenv("PIP_FIND_LINKS", " ".join(folder.as_uri() for folder in self.index.iterdir()))
        monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def put(self, name, version, requires=()):
        """Make a package an installed one."""
        publish(self.root / "installed", name, version, requires)
        [wheel] = (self.root / "installed" / name).glob("*.whl")
        shutil.unpack_archive(wheel, self.library, "zip")

    def installed(self):
        packages = importlib.metadata.distributions(path=[str(self.library)])
        return {package.name: package.version for package in packages if package.name.startswith(("torch", "triton"))}


@pytest.fixture
def desktop(empty_environment, tmp_path, monkeypatch):
    shutil.copytree(empty_environment, tmp_path / "checkout" / ".venv", symlinks=True)
    return Desktop(tmp_path / "checkout", monkeypatch)


def test_a_fresh_set_up_takes_the_newest_torch_that_has_a_triton(desktop):
    """Torch 2.16 has no Triton yet, and the index lacks 2.14, which has the newest."""
    for version in ("2.11.0+cu130", "2.13.0+cu130"):
        publish(desktop.index, "torch", version)
    choose = functools.partial(desktop.bootstrap.choose_torch, str(desktop.python), None)
    assert choose(CARDS) == "torch==2.13.*"
    assert choose(()) == TESTED_TORCH

    desktop.put("torch", "2.16.0")
    assert choose(CARDS) == TESTED_TORCH


def test_set_up_takes_the_build_for_the_newest_card_and_names_the_other(tmp_path, monkeypatch, capsys):
    cards = (gpus.GPU("GT 1030", 2048, "581.15", 6.1), gpus.GPU("RTX 5090", 32607, "581.15", 12.0))
    monkeypatch.setattr(gpus, "find_gpus", lambda: cards)
    shutil.copy(ROOT / "setup.cfg", tmp_path)
    (tmp_path / ".venv").mkdir()
    steps = []
    bootstrap = load_bootstrap()
    bootstrap.ROOT = tmp_path
    bootstrap.run_step = steps.append  # They would download gigabytes.
    bootstrap.add_triton = lambda *_: None

    bootstrap.environment(for_tests=False)
    assert any("https://download.pytorch.org/whl/cu130" in step for step in steps)
    assert "leaves out the GT 1030" in capsys.readouterr().out


@pytest.mark.windows
@pytest.mark.parametrize("change", ["none", "removed", "another version"])
def test_an_environment_is_made_again_only_when_its_python_is_replaced(change, tmp_path):
    shutil.copy(ROOT / "setup.cfg", tmp_path)
    bootstrap = load_bootstrap()
    bootstrap.ROOT = tmp_path
    run_step = bootstrap.run_step
    # The environment is real, but nothing is installed in it.
    bootstrap.run_step = lambda step: "venv" in step and run_step([*step, "--without-pip"])
    bootstrap.add_triton = lambda *_: None
    python = Path(bootstrap.environment(for_tests=False))
    package = tmp_path / ".venv" / "package"
    package.touch()

    settings = tmp_path / ".venv" / "pyvenv.cfg"
    if change == "another version":
        settings.write_text(
            settings.read_text().replace(f"version = {sysconfig.get_python_version()}", "version = 3.9")
        )
    elif change == "removed" and os.name == "nt":
        settings.write_text(settings.read_text().replace("home = ", "home = C:\\gone\nformer = "))
    elif change == "removed":
        python.unlink()
        python.symlink_to(tmp_path / "gone")

    run([bootstrap.environment(for_tests=False), "-c", "pass"])
    assert package.exists() == (change == "none")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="newer Pythons' pips trust the system's certificates")
def test_an_old_pip_is_upgraded_behind_a_companys_proxy(desktop, tmp_path, monkeypatch):
    """Such a proxy signs every site with a certificate that only the system trusts."""
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    run(["openssl", *request.split()])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert", "key")
    publish(tmp_path / "proxied", "pip", "25.2")
    for name in ("PIP_NO_INDEX", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_RETRIES", "0")

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "proxied")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("PIP_INDEX_URL", f"https://127.0.0.1:{server.server_port}")
        try:
            with pytest.raises(UserError):
                desktop.bootstrap.upgrade_pip(str(desktop.python))
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))  # which the system's defaults include
            desktop.bootstrap.upgrade_pip(str(desktop.python))
        finally:
            server.shutdown()
    assert (desktop.library / "pip-25.2.dist-info").is_dir()


# Makes the real Python report the version in a variable, and stop at the script that the batch file gives it.
OTHER_VERSION = """
import os, sys
sys.version_info = (3, int(os.environ["MINOR"]), 0)
if sys.argv[0].endswith("bootstrap.py"):
    print("chose", os.environ["MINOR"], flush=True)
    os._exit(0)
"""


@pytest.mark.windows
@pytest.mark.skipif(os.name != "nt", reason="runs a batch file")
@pytest.mark.parametrize(
    ("on_path", "known_to_py", "expected"),
    [(12, 14, "chose 12"), (15, 13, "chose 13"), (10, 15, "chose 15"), (10, 10, "was not found")],
)
def test_the_batch_file_prefers_a_python_that_has_a_triton(on_path, known_to_py, expected, tmp_path):
    Path("sitecustomize.py").write_text(OTHER_VERSION)
    Path("python.bat").write_text(f'@set MINOR={on_path}\n@"{sys.executable}" %*\n')
    is_unknown = f'@if not "%1"=="-3" if not "%1"=="-3.{known_to_py}" exit /b 103'
    Path("py.bat").write_text(f'{is_unknown}\n@set MINOR={known_to_py}\n@"{sys.executable}" %2 %3\n')
    environment = {name: value for name, value in os.environ.items() if name != "DINOV2_WIN_PYTHON"}
    environment |= {"PATH": str(tmp_path), "PYTHONPATH": str(tmp_path)}

    status = 0 if expected.startswith("chose") else 2
    assert expected in run(f'"{ROOT / "scripts" / "dinov2-win.bat"}"', status, shell=True, env=environment)


def test_every_tested_torch_has_its_triton():
    tested = Requirement(TESTED_TORCH).specifier.filter(f"2.{minor}" for minor in range(100))
    assert list(triton_windows.TRITON_OF_TORCH) == list(tested)


def test_the_table_agrees_with_the_installed_torch():
    torch = importlib.metadata.distribution("torch")
    named = [requirement for requirement in map(Requirement, torch.requires) if requirement.name == "triton"]
    release = ".".join(torch.version.split(".")[:2])
    if not named or release not in triton_windows.TRITON_OF_TORCH:
        pytest.skip("this build of torch names no Triton, or is newer than the tested ones")
    [rule] = named[0].specifier
    assert rule.version.startswith(triton_windows.TRITON_OF_TORCH[release] + ".")
    assert triton_windows.triton_series() == triton_windows.TRITON_OF_TORCH[release]


@pytest.mark.parametrize(
    ("torch", "requires", "triton"),
    [
        ("2.11.0+cu130", [], "3.6.0.post26"),
        ("2.11.9", ['triton==3.7.1; platform_system == "Linux"'], "3.7.1.post27"),
        ("2.11.9", ["filelock", 'triton~=3.8.0; platform_system == "Linux"'], "3.8.0.post29"),
    ],
    ids=["from the table", "named exactly", "named as a series"],
)
def test_set_up_adds_the_matching_triton_and_keeps_torch(torch, requires, triton, desktop, capfd):
    desktop.put("torch", torch, requires)
    desktop.bootstrap.add_triton(str(desktop.python), CARDS)
    assert desktop.installed() == {"torch": torch, "triton_windows": triton}
    assert "Going without" not in capfd.readouterr().out


def test_set_up_adds_no_triton_on_linux_or_without_cards_or_for_an_unknown_torch(desktop, capfd):
    desktop.put("torch", "2.99.0")
    for on_windows, cards in ((False, CARDS), (True, ())):
        desktop.bootstrap.windows.WINDOWS = on_windows
        desktop.bootstrap.add_triton(str(desktop.python), cards)
        assert capfd.readouterr() == ("", "")

    desktop.bootstrap.add_triton(str(desktop.python), CARDS)
    assert "No triton-windows is known to match torch 2.99.0" in capfd.readouterr().out
    assert desktop.installed() == {"torch": "2.99.0"}


def test_set_up_builds_no_triton_and_its_advice_works_once_there_is_a_wheel(desktop, tmp_path, capfd):
    desktop.put("torch", "2.16.0+cu130")
    with zipfile.ZipFile(desktop.index / "triton-windows" / "triton_windows-3.9.0.zip", "w") as source:
        source.writestr("source/pyproject.toml", BUILD_WITH_BACKEND_PY)
        source.writestr("source/backend.py", f"open({str(tmp_path / 'built')!r}, 'w').close()")

    desktop.bootstrap.add_triton(str(desktop.python), CARDS)
    printed = capfd.readouterr()
    _, going_without = (printed.out + printed.err).splitlines()
    assert "could not install triton-windows 3.9, which torch 2.16.0+cu130 needs" in going_without
    assert not (tmp_path / "built").exists()

    publish(desktop.index, "triton_windows", "3.9.0.post30")
    run(going_without.partition("Run: ")[2], shell=True)
    assert desktop.installed() == {"torch": "2.16.0+cu130", "triton_windows": "3.9.0.post30"}


@pytest.mark.slow
def test_an_earlier_environment_tries_triton_once_and_is_ready_without_it(desktop, capfd):
    desktop.bootstrap.PIP = "pip"  # The local index has no newer one.
    desktop.put("torch", "2.15.0+cu130")
    (desktop.root / ".venv" / "ready-0123456789ab").touch()  # left by a set-up with another setup.cfg
    shutil.copy(ROOT / "setup.cfg", desktop.root)
    publish(desktop.index, "project", "1.0")
    [wheel] = (desktop.index / "project").glob("*.whl")
    (desktop.root / "pyproject.toml").write_text(BUILD_WITH_BACKEND_PY)
    (desktop.root / "backend.py").write_text(
        "import os, shutil\n"
        "def build_editable(folder, *_, **__):\n"
        f"    return os.path.basename(shutil.copy({str(wheel)!r}, folder))\n"
    )

    assert desktop.bootstrap.environment(for_tests=False) == str(desktop.python)
    assert "could not install triton-windows 3.9" in capfd.readouterr().out

    publish(desktop.index, "triton_windows", "3.9.0.post30")
    assert desktop.bootstrap.environment(for_tests=False) == str(desktop.python)
    assert capfd.readouterr() == ("", "")
    assert desktop.installed() == {"torch": "2.15.0+cu130", "torchvision": "1.0"}
