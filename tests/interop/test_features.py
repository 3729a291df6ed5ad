"""Each cell of the table in docs/features.md, but for those of test_distributed.py."""

import re
from pathlib import Path

import pytest
import torch

import torchops
from tests.support.features import FEATURES, ON_A_GPU_ONLY
from tests.support.networks import KINDS, build
from tests.support.ranks import STRATEGIES
from tests.support.versions import marks_of


def marks_for(name, device):
    on_gpu, by_inductor = device == "cuda", name == "torch.compile"
    return [pytest.mark.gpu] * on_gpu + [pytest.mark.slow] * by_inductor + marks_of(name)


CELLS = [
    pytest.param(name, device, marks=marks_for(name, device))
    for name in FEATURES
    for device in ("cpu", "cuda")
    if device == "cuda" or name not in ON_A_GPU_ONLY
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "where"), CELLS)
def test_as_the_stock_model(name, where, kind, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic mode
    use, fused, dtype, tolerance = FEATURES[name]
    model, found = build(kind, True, where, dtype), []
    if fused:
        kernels = {launch.kernel for launch in torchops.explain(lambda: found.append(use(model)))}
        assert kernels
        assert "reference" not in kernels
    else:
        found.append(use(model))
    expected = use(build(kind, False, where, dtype))
    torch.testing.assert_close(found[0], expected, rtol=tolerance, atol=tolerance)


def test_the_table_lists_what_is_tested():
    page = (Path(__file__).parents[2] / "docs/features.md").read_text()
    rows = re.findall(r"^\| ([^|]+) \|((?: [FRS][^|]* \|){4})", page, re.MULTILINE)
    table = {name.replace("`", ""): cells for name, cells in rows if name != "Feature"}
    assert list(table) == [*FEATURES, *STRATEGIES]
    for name, feature in FEATURES.items():
        assert not feature.fused or table[name] == " F |" * 4
