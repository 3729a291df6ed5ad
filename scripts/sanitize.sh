#!/usr/bin/env bash
# Runs the awkward shapes of the loops' and the formulas' tests under compute-sanitizer. Needs a GPU.
# Usage: scripts/sanitize.sh [tool...]     (default: memcheck racecheck)
set -euo pipefail
cd "$(dirname "$0")/.."

# With an allocation per tensor, an overrun cannot hide in a neighbour.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
(($#)) || set -- memcheck racecheck
for tool; do
  # As cuda.bindings loads, it asks the driver for functions that it may lack, and each refusal would
  # count as an error. torchops checks the status of its own calls.
  compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=torchops --report-api-errors no \
    python -m pytest -q -p no:cacheprovider -m gpu tests/test_loops.py tests/test_elementwise.py \
    tests/test_integers.py -k 'awkward or mask_serves or every_compiled or broadcast or alignment'
done
