"""Ships the top-level `configs/` inside the package. Everything else is declared in setup.cfg."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["dinov2_win*"]), "dinov2_win.configs"],
    package_dir={"dinov2_win": "dinov2_win", "dinov2_win.configs": "configs"},
)
