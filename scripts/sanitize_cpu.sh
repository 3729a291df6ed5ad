#!/usr/bin/env bash
# Builds the CPU libraries with AddressSanitizer and UBSan, in build/sanitize, and runs the property
# tests and the random calls on them. Needs g++.
# Usage: scripts/sanitize_cpu.sh [pytest argument...]
set -euo pipefail
cd "$(dirname "$0")/.."
tests=$PWD/tests

# CUDA_HOME names a folder with no nvcc.
export CUDA_VISIBLE_DEVICES=
CUDA_HOME=$tests TORCHOPS_SANITIZERS=address,undefined \
  python setup.py --quiet build --build-base build/sanitize --build-lib build/sanitize/lib

# Python finds the package in its working folder first.
cd build/sanitize/lib
# Python itself has no sanitizer. The runtime must come first, and must find the C++ library's throw.
LD_PRELOAD="$("${CXX:-c++}" -print-file-name=libasan.so) $("${CXX:-c++}" -print-file-name=libstdc++.so)"
# Python and PyTorch keep memory at exit. tests/stress/test_memory.py looks for leaks.
export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1
python -c 'from torchops._native import build; assert "-fsanitize" in str(build)'
# A report goes straight to the descriptor, and ends the process.
python -m pytest -q -p no:cacheprovider --capture=sys -m 'not gpu' --no-red-zones \
  "$tests"/kernels/test_{properties,norm_loops,owned_rows}.py "$tests/stress/test_random_calls.py" "$@"
