#!/bin/sh
# On a machine with a GPU: the tests that need one, then the benchmark, within ten minutes.
# It installs nothing. Arguments go to run.py, which reports the cases that time runs out for.
set -u
start=$(date +%s)
cd "$(dirname "$0")/../.." || exit
export PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1
python="${PYTHON:-python}"
here() { "$python" benchmarks/gpu/checkout.py "$@"; }

case " $* " in
*" --interpret "*) ;;
*) here "$python" -c 'import phisdk; print(phisdk.get_device("gpu"))' || exit ;;
esac
jobs=$((($(env -u OMP_NUM_THREADS nproc) * 3 + 3) / 4))
[ "$jobs" -gt 12 ] && jobs=12 # each holds a model in the GPU's memory
here timeout -k 5 200 "$python" -m pytest -q -m 'gpu and not slow' -n "$jobs" tests/gpu tests/kernels
tested=$?
minutes=$(awk "BEGIN { print (555 - ($(date +%s) - $start)) / 60 }")
here "$python" benchmarks/gpu/run.py --quick --jobs "$jobs" --minutes "$minutes" "$@" && exit "$tested"
