#!/usr/bin/env bash
# Installs the last commit by every route and against each supported torch, in throwaway virtual
# environments. It takes over half an hour on two cores, so CI does not run it.
#
# Usage: [PYTHON=python3.10] scripts/check_install.sh [empty|oldest|routes|wrong_gpu ...]
#
# Needs nvcc from CUDA 13. `routes` expects pip to be set up so that torch==2.13.0 is the CPU-only
# build. `wrong_gpu` is not run by default: it needs a GPU older than Blackwell, and uses the torch
# that $PYTHON already has.
set -euo pipefail

repository=$(cd "$(dirname "$0")/.." && pwd)
base_python=$(command -v "${PYTHON:-python3}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
source=$work/source
unset TORCH_CUDA_ARCH_LIST PYTHONPATH

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }
install() { python -m pip install --quiet --no-cache-dir "$@"; }

# Fails unless standard input contains each argument.
expect() {
  local text wanted
  text=$(cat)
  for wanted; do
    [[ $text == *"$wanted"* ]] || { printf 'expected "%s" in:\n%s\n' "$wanted" "$text" >&2; return 1; }
  done
}

new_environment() {
  rm -rf venv
  "$base_python" -m venv venv
  PATH=$work/venv/bin:$PATH
  hash -r
}

# No torchops installed, and no objects left from an earlier build.
start_afresh() {
  python -m pip uninstall --quiet --yes torchops 2>/dev/null
  rm -rf "$source"
  git clone --quiet "$repository" "$source"
}

# A step works, and the report holds each argument.
works() {
  python -W ignore -m torchops | tee report
  expect "$@" <report
  python -W ignore - <<'PY' | expect '[0.0, 2.5] [0.0, 1.0]'
import torch, torchops
bias = torch.tensor([0.5, 0.5], requires_grad=True)
out = torchops.bias_act(torch.tensor([-1.0, 2.0]), bias)
out.sum().backward()
print(out.tolist(), bias.grad.tolist())
PY
}

suite() {
  install hypothesis mpmath ninja numpy pytest
  python -m pytest -q --disable-warnings -p no:cacheprovider "$source/tests" | tail -n 20
}

empty() {
  step "an empty environment, and no architecture list"
  new_environment
  start_afresh
  install "$source"
  works "torch    2.14." "toolkit 13." "+PTX"
  suite
}

oldest() {
  step "torch 2.11.0 is built against, and left in place"
  new_environment
  install torch==2.11.0
  start_afresh
  TORCH_CUDA_ARCH_LIST=9.0 install "$source"
  works "torch    2.11.0" "architectures 9.0"
  suite

  step "a CUDA torch and no toolkit, from a tree that was last built with one"
  CUDA_HOME=$work install --force-reinstall --no-deps "$source"
  works "not built, because there is no nvcc"

  step "another torch is refused, and the command in the error mends it"
  install torch==2.13.0
  (python -c 'import torchops' 2>&1 || true) | expect 2.11.0 2.13.0 --no-cache-dir
  install --force-reinstall --no-deps "$source"
  works "torch    2.13.0"
}

routes() {
  step "pip install ., with the CPU-only torch 2.13.0"
  new_environment
  install torch==2.13.0
  start_afresh
  (cd "$source" && install . && python -W ignore -c 'import torchops')
  works "torch    2.13.0" "has no CUDA support"
  suite

  step "--no-build-isolation"
  start_afresh
  install 'setuptools>=70.1'
  install --no-build-isolation "$source"
  works "torch    2.13.0"

  step "a git URL, with the newest pip"
  start_afresh
  install --upgrade pip
  install "git+file://$source"
  works "torch    2.13.0"

  step "the sdist"
  start_afresh
  install build
  python -m build --sdist --outdir dist "$source" >/dev/null
  install dist/*.tar.gz
  works "torch    2.13.0"

  step "a wheel built from the sdist"
  start_afresh
  python -m pip wheel --quiet --no-cache-dir --no-deps --wheel-dir dist dist/*.tar.gz
  python -m zipfile --list dist/*.whl | expect include/cuda/rows.cuh include/cpu/run.h py.typed
  install dist/*.whl
  works "torch    2.13.0"

  step "an editable install"
  start_afresh
  install --editable "$source"
  works "torch    2.13.0" "in $source/torchops"
}

wrong_gpu() {
  step "a build with no code for this GPU"
  TORCH_CUDA_ARCH_LIST=10.0 "$base_python" -m pip install --quiet --no-build-isolation --no-deps \
    --target site "$repository"
  PYTHONPATH=site "$base_python" - <<'PY' | expect "no code for this GPU" "still usable: 4.0"
import torch, torchops
x = torch.ones(2, device="cuda")
try:
    torchops.relu(x)
except RuntimeError as error:
    print(error)
print("still usable:", (x + x).sum().item())
PY
}

(($#)) || set -- empty oldest routes
for check; do
  case $check in
    empty | oldest | routes | wrong_gpu) "$check" ;;
    *) echo "unknown check: $check" >&2 && exit 2 ;;
  esac
done
step "all passed"
