import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from ssnet_torch.nn.second_order.pooling import SecondOrder, SecondOrderPool
from tests.functional.second_order.test_second_order import error, with_gradient
from tests.reference import second_order as reference

each_mode = pytest.mark.parametrize("mode", ["sqrt", "log", "max"])


class Operations(TorchDispatchMode):
    """Records the name of each operation."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.add(str(operation))
        return operation(*args, **(kwargs or {}))


def literal_matrix(rows, mode):
    if mode == "log":
        eps = 0.1 * np.mean(rows**2)
        return reference.log(rows, eps) - np.log(eps) * np.eye(rows.shape[1])
    return reference.sqrt(rows) if mode == "sqrt" else reference.power(reference.maximum(rows), 0.5)


@each_mode
@pytest.mark.parametrize("scale", [1e-6, 1, 1e8])
def test_dot_products_are_cosines_of_the_whole_matrices(mode, scale, device):
    x = torch.randn(3, 7, 10)
    whole = torch.tensor(np.stack([literal_matrix(rows, mode).ravel() for rows in x.double().numpy()]))
    whole = whole / whole.norm(dim=1, keepdim=True)
    pooled = SecondOrder(10, mode).to(device)(scale * x.to(device))
    assert error(pooled @ pooled.T, whole @ whole.T) < 1e-4


@each_mode
def test_the_papers_plain_triangle(mode, device):
    x = torch.randn(1, 7, 4, dtype=torch.float64)
    expected = reference.upper(literal_matrix(x[0].numpy(), mode))
    pooled = SecondOrder(4, mode, iterations=None, frobenius=False).to(device)(x.to(device))
    assert_close(pooled[0].cpu().numpy(), expected / np.linalg.norm(expected))


@each_mode
def test_a_compact_pool_has_unit_length_and_right_gradients(mode, device):
    pool = SecondOrderPool(6, 4, mode, out_features=7).to(device, torch.float64)
    maps = torch.randn(2, 6, 1, 3, dtype=torch.float64, device=device, requires_grad=True)
    assert pool(maps).shape == (2, pool.out_features) == (2, 7)
    assert pool(maps[:0]).shape == (0, 7)
    assert_close(pool(maps).norm(dim=1), maps.new_ones(2))
    assert torch.autograd.gradcheck(pool, maps, fast_mode=True)


@pytest.mark.parametrize(("reduce_to", "width"), [(4, 10), (8, 36), (256, 36), (None, 36)])
def test_channels_are_only_ever_narrowed(reduce_to, width):
    pool = SecondOrderPool(8, reduce_to)
    assert pool(torch.randn(1, 8, 2, 2)).shape[1] == pool.out_features == width
    assert bool(list(pool.parameters())) == (width < 36)


def test_the_default_neither_decomposes_nor_reads_values(device):
    pool, maps = SecondOrderPool(12, 8).to(device), torch.randn(2, 12, 2, 2, device=device)
    with Operations() as operations:
        with_gradient(pool, maps, maps[:, 0] > 0)
    # The CPU asks whether a mask leaves anything out. test_waiting.py shows that no other device does.
    banned = ["linalg", "nonzero"] + ["local_scalar"] * (device.type != "cpu")
    assert not [name for name in operations.names if any(word in name for word in banned)]


def test_bad_settings_and_shapes_are_named():
    with pytest.raises(ValueError, match="Unknown mode 'mean'"):
        SecondOrderPool(8, mode="mean")
    with pytest.raises(ValueError, match="full width, 36; got 100"):
        SecondOrderPool(8, out_features=100)
    with pytest.raises(ValueError, match="expected 8 channels"):
        SecondOrderPool(8)(torch.ones(1, 3, 3, 8))
    with pytest.raises(ValueError, match="expected 8 features"):
        SecondOrder(8)(torch.ones(1, 8, 3))
