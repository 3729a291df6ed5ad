#!/usr/bin/env bash
# Installs the last commit by every route, with each toolchain and against each supported torch, in
# throwaway environments. It takes about an hour on two cores, so CI does not run it.
#
# Usage: [PYTHON=python3.10] scripts/check_install.sh [check ...]
#
#   2.11, 2.14, ...  that torch is built against, and left in place
#   suite            the whole suite, with the torch of the check before it
#   empty            an environment with no torch, and the default architectures; needs nvcc
#   refusals         a torch that is too old, and one that has changed since the build
#   routes           an sdist, a wheel, a git URL, an editable install and --no-build-isolation
#   clang            needs clang++
#   uv               uv, in an environment that has not been activated
#   conda            conda-forge's torch; needs micromamba
#
# Packages are fetched with uv, whose cache spares a download of torch for each environment.
set -euo pipefail

repository=$(cd "$(dirname "$0")/.." && pwd)
base_python=$(command -v "${PYTHON:-python3}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
source=$work/source
unset TORCH_CUDA_ARCH_LIST PYTHONPATH VIRTUAL_ENV CONDA_PREFIX
export TORCHOPS_CACHE_DIR=$work/kernels
"$base_python" -m venv tools
tools/bin/pip install --quiet uv
uv=$work/tools/bin/uv
base_path=$PATH

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }
fetch() { "$uv" pip install --quiet --python "$(command -v python)" "$@"; }
# CUDA_HOME names a folder with no nvcc.
install() { CUDA_HOME=$work python -m pip install --quiet --no-cache-dir "$@"; }
torch_version() { python -W ignore -c 'import torch; print(torch.__version__)'; }

# Fails unless standard input contains each argument.
expect() {
  local text wanted
  text=$(cat)
  for wanted; do
    [[ $text == *"$wanted"* ]] || { printf 'expected "%s" in:\n%s\n' "$wanted" "$text" >&2; return 1; }
  done
}

use() {
  PATH=$1/bin:$base_path
  hash -r
}

# With these packages in it.
new_environment() {
  rm -rf .venv
  "$base_python" -m venv .venv
  use "$work/.venv"
  (($# == 0)) || fetch "$@"
}

# No torchops installed, and no objects left from an earlier build.
start_afresh() {
  "$uv" pip uninstall --quiet --python "$(command -v python)" torchops
  rm -rf "$source" "$TORCHOPS_CACHE_DIR"
  git clone --quiet "$repository" "$source"
}

# The report holds each argument. Ops and formulas are fused and right, and keep to torch's threads.
works() {
  python -W ignore -m torchops | tee report
  expect "$@" <report
  python - <<'PY'
import time, torch, torchops

def step(function):
    leaves = [t.detach().requires_grad_() for t in (x, bias)]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, x)

def plain(x, bias):
    return torch.atan(x + bias)  # which calls the vector maths library

torch.manual_seed(0)
x, bias = torch.randn(512, 512), torch.randn(512)
for fused in (lambda x, bias: torchops.bias_act(x, bias, "atan"), torchops.elementwise(plain)):
    assert [launch.kernel for launch in torchops.explain(step, fused)] == ["rows"] * 2
    torch.testing.assert_close(step(fused), step(plain), rtol=1e-4, atol=1e-4)

def other_threads_share(threads):
    torch.set_num_threads(threads)
    everyone, own = time.process_time(), time.thread_time()
    for _ in range(1000):
        torchops.activation(x, "atan")
    return 1 - (time.thread_time() - own) / (time.process_time() - everyone)

assert other_threads_share(1) < 0.2 < other_threads_share(2)
PY
}

# Runs the given command, which must install torchops for the torch that is there and leave that.
installs_beside_torch() {
  local before start=$SECONDS
  before=$(torch_version)
  "$@"
  echo "installed in $((SECONDS - start)) s"
  [[ $(torch_version) == "$before" ]]
  works "torch    $before"
}

release() {
  new_environment "torch==$1.*" numpy
  start_afresh
  installs_beside_torch install "$source"
  expect "at its first use, because there is no nvcc" <report
}

suite() {
  fetch "torch==$(torch_version | cut -d+ -f1)" ninja -r "$source/requirements-dev.txt"
  OMP_NUM_THREADS=1 python -m pytest -q --disable-warnings -p no:cacheprovider \
    -n logical --dist worksteal "$source/tests" | tail -n 40
}

empty() {
  new_environment
  start_afresh
  python -m pip install --quiet --no-cache-dir "$source"
  works "toolkit" "built the common kernels"
}

refusals() {
  new_environment torch==2.10.0 --no-deps
  start_afresh
  (install "$source" 2>&1 || true) | expect "torch 2.11 or later is needed, and 2.10.0 is installed"
  (CUDA_HOME=$work "$uv" pip install "$source" 2>&1 || true) | expect "2.10.0 is installed"
  python -m pip freeze | expect torch==2.10.0

  fetch torch==2.11.0 numpy
  install "$source"
  fetch torch==2.14.1
  (python -c 'import torchops' 2>&1 || true) | expect 2.11.0 2.14.1 "pip install --no-cache-dir"
  installs_beside_torch install --force-reinstall --no-deps "$source"
}

routes() {
  new_environment torch numpy build 'setuptools>=70.1' ninja pip --upgrade
  start_afresh
  python -m build --sdist --outdir dist "$source" >/dev/null
  CUDA_HOME=$work python -m pip wheel --quiet --no-cache-dir --no-deps --wheel-dir dist dist/*.tar.gz
  python -m zipfile --list dist/*.whl | expect include/cuda/rows.cuh include/cpu/run.h py.typed
  installs_beside_torch install dist/*.whl

  start_afresh
  installs_beside_torch install --no-build-isolation "git+file://$source"

  start_afresh
  installs_beside_torch install --editable "$source"
  expect "in $source/torchops" <report
}

clang() {
  new_environment torch numpy
  start_afresh
  CC=clang CXX=clang++ installs_beside_torch install "$source"
}

# The torch is not the newest, which is what uv would fetch for a build that did not find it.
uv() {
  new_environment torch==2.11.0 numpy
  start_afresh
  installs_beside_torch env PATH="$base_path" CUDA_HOME="$work" "$uv" pip install --quiet "$source"
}

conda() {
  micromamba create --quiet --yes --prefix "$work/conda" --channel conda-forge "pytorch-cpu>=2.11" numpy pip
  use "$work/conda"
  start_afresh
  installs_beside_torch install "$source"
}

(($#)) || set -- 2.11 2.14 2.15 2.16 suite clang uv conda empty refusals routes
for check; do
  step "$check"
  case $check in
    [2-9].*) release "$check" ;;
    suite | empty | refusals | routes | clang | uv | conda) "$check" ;;
    *) echo "unknown check: $check" >&2 && exit 2 ;;
  esac
done
step "all passed"
