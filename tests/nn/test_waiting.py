"""The drop-in pools never make the host wait for a GPU, so a training step can be queued ahead or captured."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ssnet_torch import nn
from tests.nn.layers import MAIN_POOLS, C, fitted

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
each_pool = pytest.mark.parametrize("name", MAIN_POOLS)
# Fewer cells than channels take other paths.
each_input = pytest.mark.parametrize(("size", "masked"), [((3, 5), False), ((3, 5), True), ((1, 2), False)])

# These copy a Python value to the device, or read a solver's status back.
WAITING = ("lift_fresh", "check_errors", "linalg_eig", "linalg_svd")


class RefuseToWait(TorchDispatchMode):
    """Fails on what would synchronise a GPU. Python values show up on the CPU, and transfers on the meta device."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        # What one of our own operators does is hidden from this mode.
        assert operation.namespace in ("aten", "prim"), operation
        assert not any(name in str(operation) for name in WAITING), operation
        result = operation(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        assert len({x.device for x in tensors if x.ndim}) <= 1, operation
        return result


@pytest.fixture
def run_without_waiting(monkeypatch):
    """Run the work that ``prepare(device)`` returns on the CPU, and on the meta device, which has no values to read."""
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda device, **settings: autocast("cpu", **settings))

    def run(prepare):
        for device in ("cpu", "meta"):
            work = prepare(device)
            with RefuseToWait():
                work()

    return run


def both_passes(name, size, masked, device):
    # In float64 the CPU leaves its own kernels aside, and does what a GPU does.
    dtype = torch.float64 if device == "cpu" else torch.float32
    pool = fitted(name, device).to(dtype)
    maps = torch.randn(2, C, *size, dtype=dtype, device=device, requires_grad=True)
    mask = maps[:, 0] > -1 if masked else None
    return lambda: pool(maps, mask).sum().backward()


@each_pool
@each_input
def test_no_operation_would_wait(name, size, masked, run_without_waiting):
    run_without_waiting(lambda device: both_passes(name, size, masked, device))


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.new_tensor(2.0),
        lambda x: torch.arange(2).to(x.device),
        lambda x: torch.linalg.solve(x, x),
        lambda x: torch.linalg.eigh(x),
    ],
)
def test_operations_that_wait_are_noticed(work, run_without_waiting):
    with pytest.raises((AssertionError, RuntimeError), match=r"aten\.|meta"):
        run_without_waiting(lambda device: lambda: work(torch.eye(2, device=device)))


@needs_gpu
@each_pool
@each_input
def test_cuda_reports_no_synchronisation(name, size, masked):
    work = both_passes(name, size, masked, "cuda")
    work()
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("side", [2, 4])
def test_a_training_step_replays_from_a_cuda_graph(side, autocast):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 12, 1), nn.SecondOrderPool(12, 8), torch.nn.Linear(36, 4)).cuda()
    twin = copy.deepcopy(model)
    images, labels = torch.randn(4, 3, side, side, device="cuda"), torch.arange(4, device="cuda")

    def step(model):
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast, cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()

    step(twin)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(model)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(model)
    for _ in range(2):
        images.normal_()
        graph.replay()
        step(twin)
    assert_close(list(model.parameters()), list(twin.parameters()), rtol=0, atol=2e-3 if autocast else 1e-4)
