import os
from pathlib import Path

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# pytest-xdist's workers inherit this. Threads that spin while they wait would take the cores from the other worker.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_collection_modifyitems(config, items):
    """Without a GPU, the tests marked ``triton`` run in the process that tests/kernels/test_interpreter.py starts."""
    if not (INTERPRETED or torch.cuda.is_available()):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("triton")])
        items[:] = [item for item in items if not item.get_closest_marker("triton")]


@pytest.fixture(autouse=True)
def _isolate(monkeypatch, tmp_path_factory):
    torch.manual_seed(0)
    monkeypatch.setenv("SSNET_CACHE", str(tmp_path_factory.getbasetemp() / "feature-cache"))


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def triton_device():
    return torch.device("cpu" if INTERPRETED else "cuda")


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compile_for_gpu(request):
    """Compile a Triton kernel ahead of time, which needs no GPU, and return its PTX."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    def build(kernel, signature, constants):
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        return triton.compile(source, target=GPUTarget("cuda", request.param, 32)).asm["ptx"]

    return build


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SSNET_DATA"):
        pytest.skip("SSNET_DATA does not name a folder of benchmark images")
    return Path(os.environ["SSNET_DATA"])
