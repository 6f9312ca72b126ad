#!/bin/sh
# Tests the GPU path, on real cards where there are any, and otherwise on two simulated ones (tests/cardsim).
#   gpu.sh [FILE.json] [pytest's arguments]
# On real cards the ViT-L benchmark of docs/performance.md follows, unless there are arguments for pytest.
# It writes FILE.json, by default benchmark.json. With one card, the ranks share it.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
simulator=$root/tests/cardsim/cardsim
figures=benchmark.json
case ${1:-} in
  -*) ;;
  *.json) figures=$1 && shift ;;
esac

if [ -z "${DINOV2_WIN_PYTHON:-}" ]; then
  "$root/scripts/test.sh" --version  # sets up .venv
  export DINOV2_WIN_PYTHON="$root/.venv/bin/python"
fi
export CARDSIM_PYTHON="$DINOV2_WIN_PYTHON"

# Runs one group of tests. Arguments such as -k may leave a group empty, for which pytest exits with 5.
status=0 ran=
group() {
  code=0
  "$@" || code=$?
  [ $code -eq 5 ] || ran=yes
  [ $code -eq 5 ] || [ $code -eq 0 ] || status=$code
}

cards=$(cd "$root" && "$DINOV2_WIN_PYTHON" -c "from dinov2_win.system import gpus; print(gpus.visible_gpu_count())")
on_cards="cuda and not dry_run and not slow"
if [ "$cards" -gt 0 ]; then
  echo "Testing on real cards: this machine has $cards."
  group "$root/scripts/test.sh" -n 0 --require-cards -m "$on_cards" "$@"
else
  echo "Testing on two simulated cards: this machine has no real one."
  unset CUDA_VISIBLE_DEVICES
  group "$simulator" "$root/scripts/test.sh" -n 0 --require-cards -m "$on_cards" "$@"
fi

if "$simulator" true; then
  echo "Testing the simulator itself, and dry runs on simulated cards."
  group env -u CUDA_VISIBLE_DEVICES "$root/scripts/test.sh" -m "(simulator or dry_run) and not slow" "$@"
else
  echo "The simulator cannot be built here, so its self-test and the dry runs are left out."
fi

[ $status -eq 0 ] || exit $status
[ -n "$ran" ] || { echo "No test was selected." >&2 && exit 5; }
if [ "$cards" -gt 0 ] && [ $# -eq 0 ]; then
  "$root/scripts/dinov2-win.sh" benchmark --config vitl14 --device cuda --json "$figures" \
    --only step --only memory --only collectives --only scaling
fi
