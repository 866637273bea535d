import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.kernels.blocks.op import block_matmul, block_product, transposed_block_product


@pytest.mark.parametrize(("width", "depth"), [(1, 1), (3, 130), (17, 64)])
def test_equals_the_dense_products(device, width, depth):
    present = torch.rand(120, 4, device=device) < torch.tensor([0.9, 0, 0.1, 0.5], device=device)
    dense = torch.randn(120, 4, width, device=device) * present[..., None]
    columns, rows = present.T.nonzero(as_tuple=True)
    blocks = dense[rows, columns], rows, columns
    weight, other = torch.randn(4, width, depth, device=device), torch.randn(120, depth, device=device)
    assert_close(block_product(*blocks, weight, 120), dense.flatten(1) @ weight.flatten(0, 1), atol=1e-4, rtol=1e-4)
    expected = torch.einsum("mkw,md->kwd", dense, other)
    assert_close(transposed_block_product(*blocks, other, 4), expected, atol=1e-4, rtol=1e-4)


def test_opcheck(device):
    terms, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in [(4, 3), (3, 3, 5)])
    rows, columns = torch.tensor([[0, 2, 1, 2], [0, 0, 2, 2]], device=device)
    torch.library.opcheck(block_matmul, (terms, rows, columns, weight, 3))
