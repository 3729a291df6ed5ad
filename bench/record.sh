#!/usr/bin/env bash
# Measures all that docs/performance.md shows of one device, and appends the rows to a file.
# Run it from the repository's root, on an idle machine. It takes about twenty minutes.
# On a GPU, JOBS whole models compile at once. The default of 11 needs 140 GB there.
set -u
if [[ $# != 2 || ! $1 =~ ^(cuda|cpu)$ ]]; then
  echo "usage: bench/record.sh cuda|cpu ROWS.jsonl" >&2
  exit 2
fi
device=$1 out=$2 status=0

# Runs one benchmark. If it fails, the others still run.
run() {
  echo "[$SECONDS s] python -m $*" >&2
  python -m "$@" --out "$out" || status=1
}

if [[ $device == cuda ]]; then
  run bench --device cuda --suites main norms transformer formulas layers sweep
  run bench --device cuda --suites small small_norms small_transformer
  run bench.optimizers --device cuda
  run bench --device cuda --suites near near_norms near_transformer functions packed dtypes more --no-compile
  TORCHINDUCTOR_COMPILE_THREADS=4 run bench.steps --device cuda --jobs "${JOBS:-11}"
  run bench.compiled --device cuda
  run bench.first_call bias+gelu --device cuda --no-compile
  run bench.first_call snake --device cuda
else
  run bench --device cpu --suites main lone cpu_norms cpu_transformer formulas layers
  run bench --device cpu --suites small small_norms small_transformer
  run bench.optimizers --device cpu
  run bench --device cpu --suites more --no-compile
  ATEN_CPU_CAPABILITY=default ONEDNN_MAX_CPU_ISA=SSE41 \
    run bench 1024x1024 float32 --device cpu --suites lone --no-compile
  fresh_pages=(bench bias+relu 4096x4096 float32 --device cpu --no-compile --default-malloc)
  run "${fresh_pages[@]}"
  run "${fresh_pages[@]}" --small-pages
  THP_MEM_ALLOC_ENABLE=1 run "${fresh_pages[@]}"
  run bench.steps --device cpu --no-compile
  run bench.first_call snake --device cpu
  run bench.import_time
fi
exit $status
