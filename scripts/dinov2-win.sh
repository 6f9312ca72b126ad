#!/bin/sh
# Runs any command in the project's environment, setting it up on first use: dinov2-win.sh doctor
exec "${DINOV2_WIN_PYTHON:-python3}" "$(dirname "$0")/bootstrap.py" "$@"
