# The stages of .ci/run, side by side, with Windows in the place of Wine. Tests that need root are left to .ci/run.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # a smaller download
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/test.sh
      - name: Linters
        run: |
          .venv/bin/ruff check .
          .venv/bin/ruff format --check .
          .venv/bin/mypy
          .venv/bin/lint-imports
          micromamba create -qy -p "$RUNNER_TEMP/actionlint" -c conda-forge actionlint
          "$RUNNER_TEMP/actionlint/bin/actionlint"
      - run: scripts/test.sh -m slow -k "released_small or installed_package or old_pip or conda_environment"

  simulated-cards:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the CUDA build that the simulator is known to run
        run: |
          python -m venv .venv
          .venv/bin/pip install --no-cache-dir "torch<2.15" torchvision
      - run: scripts/gpu.sh

  windows:
    strategy:
      fail-fast: false
      matrix:
        torch: [newest, oldest]
    runs-on: windows-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.torch == 'oldest'
        shell: bash
        run: |
          python -m venv .venv
          .venv/Scripts/python -m pip install "$(sed 's/>=/==/; s/,.*/.*/' dinov2_win/system/tested_torch.txt)" torchvision
      - run: scripts\run_2gpu.bat --steps 4 evaluation.max_images=200
        shell: cmd
      - run: scripts\test.bat
        shell: cmd
