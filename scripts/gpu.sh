#!/usr/bin/env bash
# Tests and measures the GPU path in stages, on real cards where there are any, and otherwise on simulated ones.
#
#   gpu.sh [--output FOLDER] [--limit SECONDS] [STAGE...] [arguments for pytest, or for benchmark]
#
#   parity      gradients, and parity with the original and with the plain model
#   benchmark   the time and the memory of a ViT-L step
#   two-ranks   the backend and training on two ranks, which share a card if there is only one
#   scaling     the speed of two ranks, over shared memory and with the host's signals as on Windows
#   others      the remaining tests on cards
#   simulator   the simulator's self-test, and the dry runs
#
# By default real cards get all but `simulator`, and simulated ones all but `benchmark` and `scaling`. With arguments,
# those two run only if they are named. Whatever the others did, each stage leaves STAGE.log and a line in summary.txt,
# and the measuring ones STAGE.json, in FOLDER (default: runs/gpu). A stage is stopped after 540 s on real cards.
# DINOV2_WIN_PYTHON names an interpreter to use instead of .venv. Nothing is downloaded then.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
simulator=$root/tests/cardsim/cardsim
parity_tests=(tests/cuda/test_cuda_gradients.py tests/methods tests/kernels/test_fast_paths.py)
two_rank_tests=(tests/distributed tests/cuda/test_cuda_training.py tests/parallel/test_load_balancer.py)

output=$root/runs/gpu limit= stages=()
while [ $# -gt 0 ]; do
  case $1 in
    --output) output=${2:?--output needs a folder} && shift ;;
    --limit) limit=${2:?--limit needs a number of seconds} && shift ;;
    parity | benchmark | two-ranks | scaling | others | simulator) stages+=("$1") ;;
    -h | --help) sed -n '2,/^set /s/^# \?//p' "$0" && exit ;;
    -* | *=*) break ;;
    *) echo "Error: there is no stage '$1'. See gpu.sh --help." >&2 && exit 2 ;;
  esac
  shift
done
arguments=("$@")
mkdir -p "$output"
output=$(realpath "$output")

if [ -z "${DINOV2_WIN_PYTHON:-}" ]; then
  "$root/scripts/test.sh" --version # sets up .venv
  DINOV2_WIN_PYTHON=$root/.venv/bin/python
fi
python=$("$DINOV2_WIN_PYTHON" -c "import sys; print(sys.executable)") # which also works from another folder
export DINOV2_WIN_PYTHON=$python CARDSIM_PYTHON=$python PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
cd "$root"

summarize() { echo "$*" | tee -a "$output/summary.txt"; }

cards=$("$python" -c "from dinov2_win.system import gpus; print(gpus.visible_gpu_count())")
if [ "$cards" -gt 0 ]; then
  summarize "Real cards: this machine has $cards."
  on_cards=() on_dry_cards=() pytest_options=(--allow-missing)
  limit=${limit:-540}
else
  summarize "Two simulated cards: this machine has no real one."
  unset CUDA_VISIBLE_DEVICES
  on_cards=("$simulator") on_dry_cards=("$simulator" --dry --cards 4090,4090) pytest_options=()
  limit=${limit:-1500} # The processor does the cards' work, and nobody pays for it by the minute.
fi
if [ ${#stages[@]} -eq 0 ]; then
  if [ "$cards" -eq 0 ]; then
    stages=(parity two-ranks others simulator)
  elif [ ${#arguments[@]} -gt 0 ]; then
    stages=(parity two-ranks others)
  else
    stages=(parity benchmark two-ranks scaling others)
  fi
fi

# A machine's own Python may lack some of what the package requires. That is said once, ahead of the tracebacks.
missing=$("$python" - <<'PYTHON'
import configparser, importlib.metadata, re
package = configparser.ConfigParser()
package.read("setup.cfg")
names = [re.match(r"[\w.-]+", line)[0] for line in package["options"]["install_requires"].strip().splitlines()]
print(*(name for name in names if not any(importlib.metadata.distributions(name=name))))
PYTHON
)
[ -z "$missing" ] || summarize "Required packages that $python lacks: $missing."

# Each of these three sets `words` to a stage's command.
tests_of() {
  words=("${on_cards[@]}" "$python" -m pytest -v -ra --durations=5 --continue-on-collection-errors --require-cards
    "${pytest_options[@]}" -m "cuda and not dry_run and not slow")
  local path
  for path in "$@"; do
    if [[ $path == -* || -e $path ]]; then words+=("$path"); fi
  done
}

benchmark_of() {
  rm -f "$output/$stage.json" # Earlier figures must not pass for this run's.
  words=("${on_dry_cards[@]}" "$python" -m dinov2_win benchmark --config vitl14 --device cuda
    --json "$output/$stage.json" parallel.backend=shm parallel.stream_signals=false "$@")
}

command_of_stage() {
  case $stage in
    parity) tests_of "${parity_tests[@]}" ;;
    two-ranks) tests_of "${two_rank_tests[@]}" ;;
    others) tests_of tests "${parity_tests[@]/#/--ignore=}" "${two_rank_tests[@]/#/--ignore=}" ;;
    benchmark) benchmark_of --only step --only memory ;;
    scaling) benchmark_of --only scaling --only collectives ;;
    simulator)
      words=(env -u CUDA_VISIBLE_DEVICES scripts/test.sh "${pytest_options[@]}")
      words+=(-m "(simulator or dry_run) and not slow")
      ;;
  esac
}

# `timeout` gives the stage a process group. Ranks ignore interrupts, and one that stayed would keep its video memory.
job=
end_job() { [ -z "$job" ] || kill -KILL -- "-$job" 2>/dev/null || true; }
trap end_job EXIT
trap 'summarize "${stage:-}: interrupted"; exit 130' INT TERM

failures=0 selected=0
for stage in "${stages[@]}"; do
  echo "=== $stage"
  command_of_stage
  log=$output/$stage.log started=$SECONDS code=0
  : >"$log"
  # After an interrupt, pytest still reports on the tests so far.
  timeout --signal=INT --kill-after=15 "$limit" "${words[@]}" "${arguments[@]}" </dev/null >>"$log" 2>&1 &
  job=$!
  tail -n +1 -s 0.1 -f --pid="$job" "$log" &
  wait "$job" || code=$?
  end_job
  job=
  wait

  seconds=$((SECONDS - started))
  if [ "$code" -eq 0 ]; then
    outcome=passed
  elif [ "$code" -eq 5 ] && [ ${#arguments[@]} -gt 0 ]; then
    outcome="nothing selected" # as -k may leave a stage
  elif [ "$code" -eq 124 ] || { [ "$code" -eq 137 ] && [ "$seconds" -ge "$limit" ]; }; then
    outcome="FAILED at the time limit"
  else
    outcome="FAILED with exit code $code"
  fi
  [[ $outcome != FAILED* ]] || failures=$((failures + 1))
  [ "$outcome" = "nothing selected" ] || selected=$((selected + 1))
  summarize "$stage: $outcome, after $seconds s. $(tail -n 1 "$log" | sed 's/^=* //; s/ =*$//')"
done

echo "=== $output/summary.txt"
cat "$output/summary.txt"
[ "$selected" -gt 0 ] || { echo "No test was selected." >&2 && exit 5; }
[ "$failures" -eq 0 ]
