#!/bin/sh
# The tests on the Windows builds of Python and PyTorch, under Wine. Arguments go to pytest: CI passes `-m windows`.
set -e
cd "$(dirname "$0")/.."
scripts/winpy --install -r setup.cfg --extra dev
DINOV2_WIN_PYTHON=python scripts/winpy --cmd 'scripts\test.bat' "$@"
