import pytest
import torch

from ssnet_torch.kernels.gmp import _spans, gmp_weights


def test_opcheck(device):
    codes = torch.randn(2, 4, 9, device=device).mT.requires_grad_()
    xy = torch.rand(2, 9, 2, device=device, requires_grad=True)
    torch.library.opcheck(gmp_weights, (codes, xy, torch.randint(-1, 3, (2, 9), device=device), 3, 1.0, 0.1, 1.0))


def test_one_large_region_does_not_pad_the_small_ones():
    sizes = torch.tensor([500, 499] + [3] * 1000 + [2] * 10)
    assert list(_spans(sizes, spare=1000)) == [(0, 2, 500), (2, 1012, 3)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_forward_and_backward_synchronise_once(recwarn):
    codes = torch.randn(2, 90, 4, device="cuda", requires_grad=True)
    xy, region = torch.rand(2, 90, 2, device="cuda"), torch.randint(-1, 5, (2, 90), device="cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        gmp_weights(codes, xy, region, 5, 1.0, 0.1, 1.0)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in recwarn) == 1
