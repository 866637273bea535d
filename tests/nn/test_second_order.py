import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ssnet_torch.nn.second_order import SecondOrder, SecondOrderPool
from tests.functional.test_second_order import error, with_gradient
from tests.reference import second_order as reference

each_mode = pytest.mark.parametrize("mode", ["sqrt", "log", "max"])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Operations(TorchDispatchMode):
    """Records the name of each operation and the size of the largest tensor."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = set(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.names.add(str(operation))
        self.largest = max([self.largest, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        return result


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


@each_mode
def test_a_padded_map_equals_itself_alone(mode, device):
    pool = SecondOrderPool(8, 6, mode).to(device)
    small, tall = torch.randn(1, 8, 37, 53, device=device), torch.randn(1, 8, 64, 40, device=device)
    maps = torch.full((2, 8, 64, 53), torch.nan, device=device)
    maps[:1, :, :37], maps[1:, :, :, :40] = small, tall
    pooled = pool(maps.to(memory_format=torch.channels_last), maps[:, 0].isfinite())
    assert_close(pooled, torch.cat([pool(small), pool(tall)]))
    pooled.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in pool.parameters())


@each_mode
def test_an_empty_mask_gives_zeros_and_zero_gradients(mode, device):
    pool = SecondOrderPool(8, 6, mode).to(device)
    maps = torch.randn(2, 8, 2, 2, device=device, requires_grad=True)
    pooled = pool(maps, torch.zeros(2, 2, 2, dtype=torch.bool, device=device))
    gradients = torch.autograd.grad(pooled.sum(), [maps, *pool.parameters()])
    assert all((tensor == 0).all() for tensor in (pooled, *gradients))


@each_mode
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_one_bad_image_leaves_the_others_alone(mode, poison, device):
    pool, maps = SecondOrderPool(8, None, mode).to(device), torch.randn(4, 8, 2, 2, device=device)
    maps[0, 3, 1, 1] = poison
    assert pool(maps)[0].isnan().all()
    assert_close(pool(maps)[1:], pool(maps[1:]))


@each_mode
def test_training_on_degenerate_maps_stays_finite(mode, device):
    convolution, pool = torch.nn.Conv2d(3, 16, 1).to(device), SecondOrderPool(16, None, mode).to(device)
    images, target = torch.randn(4, 3, 3, 3, device=device), torch.rand(136, device=device)
    images[0] = 1
    alive = torch.ones(4, 16, 1, 1, device=device)
    alive[:, ::2] = alive[1] = 0
    optimizer = torch.optim.SGD(convolution.parameters(), lr=0.01)
    losses = []
    for _ in range(200):
        optimizer.zero_grad()
        losses.append(-(pool(convolution(images).relu() * alive) @ target).mean())
        losses[-1].backward()
        optimizer.step()
    assert torch.stack(losses).isfinite().all() and losses[-1] < losses[0]


@each_mode
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("side", [2, 4])
def test_half_precision_is_close_to_float32(mode, dtype, side, device):
    pool = SecondOrderPool(12, 8, mode).to(device, dtype)
    maps = (300 + 100 * torch.randn(2, 12, side, side, device=device)).to(dtype)
    with torch.autocast(device.type, dtype):
        pooled, gradient = with_gradient(pool, maps)
    expected, expected_gradient = with_gradient(pool.float(), maps.float())
    assert_close(pooled, expected)
    assert error(gradient, expected_gradient) < 1e-2


@pytest.mark.parametrize(("mode", "side"), [("sqrt", 2), ("sqrt", 4), ("log", 2), ("max", 2)])
def test_compiles_whole_under_autocast_and_exports(mode, side, device):
    torch.compiler.reset()
    pool, maps = SecondOrderPool(12, 8, mode).to(device), torch.randn(2, 12, side, side, device=device)
    mask = maps[:, 0] > -1
    expected = with_gradient(pool, maps, mask)
    with torch.autocast(device.type, torch.bfloat16):
        results = with_gradient(torch.compile(pool, fullgraph=True, backend="aot_eager"), maps, mask)
    assert_close(results, expected, rtol=1e-4, atol=1e-4)
    assert_close(torch.export.export(pool, (maps, mask)).module()(maps, mask), expected[0])


@pytest.mark.parametrize(("side", "out_features"), [(2, None), (4, 20)])
def test_onnx_with_a_dynamic_batch(side, out_features, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pool, maps = SecondOrderPool(12, 8, out_features=out_features).eval(), torch.randn(5, 12, side, side)
    torch.onnx.export(pool, (maps[:2],), tmp_path / "pool.onnx", dynamic_shapes=[{0: "batch"}], verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "pool.onnx", providers=["CPUExecutionProvider"])
    for batch in (maps, maps[:1]):
        assert_close(torch.from_numpy(session.run(None, {"maps": batch.numpy()})[0]), pool(batch))


@each_mode
def test_memory_is_linear_in_the_cells(mode, device):
    pool, maps = SecondOrderPool(64, mode=mode).to(device), torch.randn(1, 64, 250, 100, device=device)
    with Operations() as operations:
        with_gradient(pool, maps)
    assert operations.largest == maps.numel()


def test_the_default_neither_decomposes_nor_reads_values(device):
    pool, maps = SecondOrderPool(12, 8).to(device), torch.randn(2, 12, 2, 2, device=device)
    with Operations() as operations:
        with_gradient(pool, maps, maps[:, 0] > 0)
    assert not [name for name in operations.names if "linalg" in name or "local_scalar" in name or "nonzero" in name]


@needs_gpu
@pytest.mark.parametrize("side", [2, 4])
def test_a_training_step_replays_from_a_cuda_graph(side):
    pool = SecondOrderPool(12, 8).cuda()
    graphed = torch.cuda.make_graphed_callables(
        SecondOrderPool(12, 8).cuda(), (torch.randn(2, 12, side, side, device="cuda", requires_grad=True),)
    )
    graphed.load_state_dict(pool.state_dict())
    maps = torch.randn(2, 12, side, side, device="cuda")
    assert_close(with_gradient(graphed, maps), with_gradient(pool, maps))


def test_bad_settings_and_shapes_are_named():
    with pytest.raises(ValueError, match="Unknown mode 'mean'"):
        SecondOrderPool(8, mode="mean")
    with pytest.raises(ValueError, match="full width, 36; got 100"):
        SecondOrderPool(8, out_features=100)
    with pytest.raises(ValueError, match="expected 8 channels"):
        SecondOrderPool(8)(torch.ones(1, 3, 3, 8))
    with pytest.raises(ValueError, match="expected 8 features"):
        SecondOrder(8)(torch.ones(1, 8, 3))
