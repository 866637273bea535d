import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.codebooks.vlad import vlad
from tests.reference import encoders, vlfeat_encoders


@pytest.mark.skipif(vlfeat_encoders.LIBRARY is None, reason="VLFeat is not installed")
@pytest.mark.parametrize("sigma", [None, 2.0])
@pytest.mark.parametrize(("size", "width"), [(1, 1), (5, 3), (70, 130)])
def test_equals_vlfeat(device, size, width, sigma):
    x, codebook = torch.randn(301, width), torch.randn(size, width)
    shares = encoders.soft_codes(x, codebook, sigma) if sigma else encoders.hard_codes(x, codebook)
    arrays = x.numpy(), codebook.numpy(), shares.numpy()
    found = vlad(x[None].to(device), codebook.to(device), sigma=sigma)[0].cpu()
    raw = vlfeat_encoders.vl_vlad(*arrays, flags=vlfeat_encoders.VLAD_UNNORMALIZED)
    assert_close(found, torch.from_numpy(raw), atol=1e-3, rtol=1e-3)
    assert_close(found / found.norm(), torch.from_numpy(vlfeat_encoders.vl_vlad(*arrays)), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("sigma", [None, 1.0])
def test_gradients(device, sigma):
    inputs = [
        torch.randn(shape, dtype=torch.double, device=device, requires_grad=True) for shape in [(2, 5, 3), (4, 3)]
    ]
    assert torch.autograd.gradcheck(lambda *args: vlad(*args, sigma=sigma), inputs)
