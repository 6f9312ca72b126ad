#!/bin/sh
# The linear probe: --weights RUN --train-data DIR --val-data DIR --output-dir DIR [--quick]
exec "$(dirname "$0")/dinov2-win.sh" evaluate linear "$@"
