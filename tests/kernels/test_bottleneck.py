import numpy as np
import pytest
import torch

from ssnet_torch.kernels.bottleneck.op import bottleneck_edges
from tests.reference import saliency as reference


def test_operator_is_well_registered(device):
    weights, seeds = torch.rand(2, 5, 5, device=device).mT, torch.rand(5, 2, device=device).T < 0.4
    torch.library.opcheck(bottleneck_edges, (weights, seeds))


@pytest.mark.triton
@pytest.mark.parametrize(("count", "dtype"), [(1, torch.float32), (12, torch.float64), (35, torch.float32)])
def test_triton_finds_the_bottleneck_edges(count, dtype, triton_device):
    from ssnet_torch.kernels.bottleneck import cuda

    weights, seeds = reference.random_graphs(count, dtype)
    edges = cuda.bottleneck_edges(weights.to(triton_device), seeds.to(triton_device)).cpu()
    assert torch.equal(edges, bottleneck_edges(weights, seeds))
    for graph, start, edge in zip(weights.numpy(), seeds.numpy(), edges.numpy(), strict=True):
        expected = reference.bottleneck_distance(graph, start)
        np.testing.assert_array_equal(edge < 0, start | np.isinf(expected))
        np.testing.assert_array_equal(graph.ravel()[edge[edge >= 0]], expected[edge >= 0])


@pytest.mark.parametrize("dtype", ["fp32", "fp64"])
def test_triton_kernel_compiles(dtype, compile_for_gpu):
    from ssnet_torch.kernels.bottleneck.cuda import grow_kernel

    signature = {"weights": f"*{dtype}", "seeds": "*u8", "edges": "*i64", "count": "i32"}
    assert ".entry grow_kernel" in compile_for_gpu(grow_kernel, signature, {"BLOCK": 128})
