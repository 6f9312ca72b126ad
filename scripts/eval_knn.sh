#!/bin/sh
# k-NN: --weights RUN --train-data DIR --val-data DIR --output-dir DIR
exec "$(dirname "$0")/dinov2-win.sh" evaluate knn "$@"
