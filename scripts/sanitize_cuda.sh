#!/usr/bin/env bash
# Runs the property tests, random calls and the loops' awkward shapes under compute-sanitizer.
# Needs a GPU.
# Usage: scripts/sanitize_cuda.sh [memcheck] [racecheck] [initcheck] [pytest argument...]
set -euo pipefail
cd "$(dirname "$0")/.."

tools=()
while [[ ${1:-} =~ ^(mem|race|init)check$ ]]; do
  tools+=("$1")
  shift
done
((${#tools[@]})) || tools=(memcheck racecheck initcheck)

# With an allocation per tensor, an overrun cannot hide in a neighbour, nor a missing write behind an
# earlier one.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
chosen='properties or random_calls or awkward or mask_serves or every_compiled or broadcast or alignment'
# A graph cannot be captured without the caching allocator.
chosen="($chosen or owned_rows or ties_and_nans) and not capture"
# Each core gets a sanitizer of its own. Under a single one, pytest-xdist's workers take minutes to start.
cores=$(OMP_NUM_THREADS= nproc)
export OMP_NUM_THREADS=1
status=0
for tool in "${tools[@]}"; do
  # initcheck must see PyTorch's kernels too, or all that they write would count as never written.
  filter=(--kernel-name kns=torchops)
  [[ $tool != initcheck ]] || filter=()
  # A new thread asks the driver for a context that it may lack, and the refusal would count as an
  # error. torchops checks the status of its own calls.
  seq "$cores" | xargs -P "$cores" -I% \
    compute-sanitizer --tool "$tool" --error-exitcode 1 --target-processes all --report-api-errors no "${filter[@]}" \
    python -m pytest -q -p no:cacheprovider --shard "%/$cores" -m gpu --no-red-zones --examples 40 --calls 1000 \
    tests/kernels/test_{properties,loops,integers,norm_loops,on_chip,owned_rows}.py tests/stress/test_random_calls.py \
    tests/formulas/test_operands.py tests/fuse/test_pooling.py -k "$chosen" "$@" || status=1
done
exit $status
