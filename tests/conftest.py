import os
import tempfile

import hypothesis
import pytest
import torch

from torchops._fuse import sizes


def pytest_addoption(parser):
    group = parser.getgroup("torchops")
    group.addoption("--stress", action="store_true", help="full counts, and huge tensors")
    group.addoption("--calls", type=int, help="how many random calls to make on each device")
    group.addoption("--examples", type=int, default=200, help="for each property test")
    group.addoption("--shard", default="1/1", help="K/N: every Nth test, from the Kth")
    group.addoption(
        "--no-red-zones",
        action="store_true",
        help="for a sanitizer: each tensor of a random call ends where its allocation does",
    )


def pytest_configure(config):
    # Kernels are compiled afresh, and not into the user's cache, unless one is chosen. Some are
    # compiled during collection. Workers and nested runs inherit the folder.
    if not os.environ.get("TORCHOPS_CACHE_DIR"):
        folder = tempfile.TemporaryDirectory(prefix="torchops-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["TORCHOPS_CACHE_DIR"] = f"{folder.name}/torchops"
        os.environ["XDG_CACHE_HOME"] = folder.name  # onnxruntime writes there as it is imported
    hypothesis.settings.register_profile(
        "seeded",
        max_examples=config.getoption("examples"),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    first, count = map(int, config.getoption("shard").split("/"))
    items[:] = items[first - 1 :: count]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def stress(pytestconfig):
    return pytestconfig.getoption("stress")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def every_site_runs(monkeypatch):
    """For `fuse`: a CPU fuses convolutions, and a GPU fuses small tensors in full precision."""
    monkeypatch.setattr("torchops._fuse.sizes.BUILT_IN", sizes.ANY_SIZE)
    monkeypatch.setattr("torchops._fuse.sizes.NORM", sizes.ANY_SIZE)
    monkeypatch.setattr("torchops._fuse.sizes.GROUP_NORM", sizes.ANY_SIZE)
    monkeypatch.setattr("torchops._fuse.sizes.LONE_NORM", sizes.Least(*[sizes.LONE_NORM.cpu] * 2))
    monkeypatch.setattr("torchops._fuse.sizes.LOSS", sizes.Least(*[sizes.LOSS.cpu] * 2))
    monkeypatch.setattr("torchops._fuse.sizes.FORMULA", sizes.Least(*[sizes.FORMULA.cpu] * 2))
    monkeypatch.setattr("torchops._fuse.products.adds_bias_apart", torch.is_tensor)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
