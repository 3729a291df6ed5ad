"""Real processes, joined on loopback. support/ranks/ is what they run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import ranks
from tests.support.bounds import assert_close_in_float32
from tests.support.networks import build, column_of
from tests.support.paths import documented_paths
from tests.support.ranks import training

pytestmark = pytest.mark.slow
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
ROOT = Path(__file__).parents[2]
# The source tree comes last on the path, so that it does not hide an installed torchops.
RANK = f"""
import sys
sys.path.append({str(ROOT)!r})
from tests.support.ranks import main
main(*sys.argv[1:])
"""


# NCCL allows only one rank on a GPU, and gloo lets two share it.
@pytest.fixture(
    scope="module",
    params=[
        "gloo cpu 2",
        pytest.param("nccl cuda 1", marks=pytest.mark.gpu),
        pytest.param("gloo cuda 2", marks=pytest.mark.gpu),
    ],
)
def results(tmp_path_factory, request):
    folder, (backend, device, size) = tmp_path_factory.mktemp("ranks"), request.param.split()
    command = [sys.executable, "-c", RANK, (folder / "store").as_uri(), backend, device, size]
    files = [folder / str(rank) for rank in range(int(size))]
    processes = [
        subprocess.Popen([*command, file.name, file], env=os.environ | LOOPBACK) for file in files
    ]
    try:
        assert not any(process.wait(600) for process in processes)
    finally:
        for process in processes:
            process.kill()
    return [*map(torch.load, files)]


@pytest.mark.parametrize(
    ("kind", "dtype"), training.NETWORKS, ids=lambda value: str(value).removeprefix("torch.")
)
@pytest.mark.parametrize("strategy", training.STRATEGIES)
def test_twenty_steps_give_the_losses_of_one_stock_process(results, strategy, kind, dtype):
    expected = training.train(build(kind, False, dtype=dtype))
    for result in (rank[strategy, kind, dtype] for rank in results):
        assert not isinstance(result, str), result
        found, path = result
        assert path == documented_paths()[strategy][column_of(kind)]
        if dtype == torch.float32:
            assert_close_in_float32(found, expected, training.STEPS)
        else:
            torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", ranks.CHECKS)
def test_on_each_rank(results, name):
    if len(results) == 1 and name in ranks.FOR_TWO:
        pytest.skip("needs two ranks")
    for rank in results:
        assert rank[name] is None, rank[name]


def test_the_example():
    script = ROOT / "examples/parallel.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *on_loopback, script, "--device", "cpu"]
    output = subprocess.check_output(command, env=os.environ | LOOPBACK, text=True, timeout=600)
    rows = [line.split() for line in output.splitlines() if line.startswith(("ddp", "fsdp", "tp"))]
    assert [row[0] for row in rows] == ["ddp", "fsdp", "tp"]
    for _, loss, single, *kernels in rows:
        assert float(loss) == pytest.approx(float(single), rel=1e-4)
        assert kernels == ["rows"]
