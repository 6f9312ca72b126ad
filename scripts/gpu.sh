#!/bin/sh
# The CUDA tests, then the ViT-L benchmark of docs/performance.md. With one card, the ranks share it.
set -e
here=$(dirname "$0")
"$here/test.sh" -n 0 -m cuda
"$here/dinov2-win.sh" benchmark --config vitl14 --device cuda --json "${1:-benchmark.json}" \
  --only step --only memory --only collectives --only scaling
