import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.codebooks.fisher import fisher_vector
from tests.reference import encoders, vlfeat_encoders


def mixture(size, width, dtype=torch.float32):
    means, variances = torch.randn(size, width, dtype=dtype), 0.5 + torch.rand(size, width, dtype=dtype)
    return means, variances, torch.randn(size, dtype=dtype).softmax(0)


@pytest.mark.skipif(vlfeat_encoders.LIBRARY is None, reason="VLFeat is not installed")
@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize(("size", "width"), [(1, 1), (5, 3), (70, 130), (128, 64)])
def test_equals_vlfeat(device, size, width, differentiated):
    x, model = 1.5 * torch.randn(301, width), mixture(size, width)
    model[2][1::4] = 1e-7
    expected = torch.from_numpy(vlfeat_encoders.vl_fisher(x.numpy(), *[part.numpy() for part in model]))
    found = fisher_vector(x[None].to(device).requires_grad_(differentiated), *[part.to(device) for part in model])
    assert_close(found[0].cpu(), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("differentiated", [False, True])
def test_a_large_offset_costs_no_accuracy(device, differentiated):
    x, (means, variances, priors) = torch.randn(200, 8) + 1e4, mixture(6, 8)
    model = means + 1e4, variances, priors
    expected = encoders.fisher_codes(x.double(), *[part.double() for part in model]).mean(0)
    found = fisher_vector(x[None].to(device).requires_grad_(differentiated), *[part.to(device) for part in model])
    assert_close(found[0].cpu(), expected.float(), atol=1e-4, rtol=1e-4)


def test_gradients(device):
    inputs = [
        part.to(device).requires_grad_() for part in (torch.randn(2, 5, 3).double(), *mixture(3, 3, torch.double))
    ]
    mask = torch.tensor([[True] * 5, [True, False, True, False, False]], device=device)
    assert torch.autograd.gradcheck(lambda *args: fisher_vector(*args, mask), inputs)


def test_no_rows_give_zeros():
    assert_close(fisher_vector(torch.zeros(2, 0, 3), *mixture(4, 3)), torch.zeros(2, 24))


def test_names_wrong_shapes():
    means, variances, priors = mixture(4, 3)
    with pytest.raises(ValueError, match=r"\(B, N, 3\)"):
        fisher_vector(torch.zeros(5, 3), means, variances, priors)
    with pytest.raises(ValueError, match="priors of shape"):
        fisher_vector(torch.zeros(1, 5, 3), means, variances, priors[:2])
