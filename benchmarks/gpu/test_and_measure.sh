#!/bin/sh
# On a machine with a GPU: the tests that need one, then the benchmark, within ten minutes.
# Arguments go to run.py. Cases that time runs out for are reported as such.
set -u
cd "$(dirname "$0")/../.." || exit
python="${PYTHON:-python}"
"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no GPU")' || exit

jobs=$((($(nproc) * 3 + 3) / 4))
[ "$jobs" -gt 12 ] && jobs=12 # each holds a model in the GPU's memory
start=$(date +%s)
timeout -k 5 180 "$python" -m pytest -q -m gpu -n "$jobs"
tested=$?
minutes=$(awk "BEGIN { print (555 - ($(date +%s) - $start)) / 60 }")
"$python" benchmarks/gpu/run.py --quick --jobs "$jobs" --minutes "$minutes" "$@" && exit "$tested"
