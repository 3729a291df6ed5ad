"""Each cell of the table in docs/features.md, but for those of test_distributed.py."""

import pytest
import torch

from tests.support.bounds import assert_close_in_float32
from tests.support.features import FEATURES, ON_A_GPU_ONLY
from tests.support.networks import COLUMNS, KINDS, build, column_of
from tests.support.paths import Unwatched, Watcher, documented_paths
from tests.support.ranks.training import STRATEGIES
from tests.support.versions import marks_of

TABLE = documented_paths()
SLOW = {"torch.compile", "dynamic shapes", "compiled autograd", "ONNX"}


def marks_for(name, device):
    on_gpu, is_slow = device == "cuda", name in SLOW
    return [pytest.mark.gpu] * on_gpu + [pytest.mark.slow] * is_slow + marks_of(name)


def dtypes_for(name, kind):
    """float64 shows the smallest mistakes, but only float32 takes the fused approximations.

    Where fused kernels run, a column's own network takes both, and a family's examples float32.
    """
    if FEATURES[name].dtype:
        return [FEATURES[name].dtype]
    if "F" not in TABLE[name][column_of(kind)]:
        return [torch.float64]
    return [torch.float64, torch.float32] if kind in COLUMNS else [torch.float32]


CELLS = [
    pytest.param(
        *(name, device, kind, dtype),
        marks=marks_for(name, device),
        id=f"{name}-{device}-{kind}-{str(dtype)[6:]}",
    )
    for name in FEATURES
    for device in ("cpu", "cuda")
    if device == "cuda" or name not in ON_A_GPU_ONLY
    for kind in KINDS
    for dtype in dtypes_for(name, kind)
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize(("name", "where", "kind", "dtype"), CELLS)
def test_as_the_stock_model(name, where, kind, dtype, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic mode
    use, _, tolerance = FEATURES[name]
    column = column_of(kind)
    ours, stock, path = Watcher(column), Watcher(column), TABLE[name][column]
    results = [use(build(kind, True, where, dtype), ours)]
    if where == "cuda" and kind in COLUMNS and set(TABLE[name].values()) != {"F"}:
        results.append(use(build(kind, True, where, dtype), Unwatched()))
    expected = use(build(kind, False, where, dtype), stock)
    for found in results:
        if dtype == torch.float32 and tolerance is None:
            assert_close_in_float32(found, expected)
        else:
            torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert ours.path(stock) == path


def test_the_table_lists_what_is_tested():
    assert list(TABLE) == [*FEATURES, *STRATEGIES]
    assert all(list(row) == list(COLUMNS) for row in TABLE.values())
