name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: windows-latest, test: 'scripts\test.bat' }
          - { os: ubuntu-latest, test: scripts/test.sh }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # the runners have no GPU
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ${{ matrix.test }}
      - if: runner.os == 'Linux'
        run: |
          . .venv/bin/activate
          ruff check .
          ruff format --check .
          mypy
          lint-imports
