import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.codebooks.statistics import mixture_statistics
from tests.reference import encoders


@pytest.mark.parametrize("length", [1, 97, 17_000])
@pytest.mark.parametrize("dense", [False, True], ids=["no_gradient", "gradient"])
def test_equals_the_literal_sums(length, dense, device):
    x, model = torch.randn(2, length, 3), (torch.randn(5, 3), 0.5 + torch.rand(5, 3), torch.full((5,), 0.2))
    partitions = [(torch.randint(0, 2, (2, length)), 2), (torch.randint(-1, 3, (2, length)), 3)]
    moved = [part.to(device, copy=True).requires_grad_(dense) for part in (x, *model)]
    found = mixture_statistics(*moved, [(region.to(device), count) for region, count in partitions])
    counts, sums, likelihood = (part.detach().cpu() for part in found)

    means, variances, priors = (part.double() for part in model)
    for b, rows in enumerate(x.double()):
        members = torch.stack([region[b] == label for region, count in partitions for label in range(count)])
        shares, residuals = encoders.posteriors(rows, means, variances, priors), rows[:, None] - means
        expected = torch.einsum("rn,nk,onkc->rokc", members.double(), shares, torch.stack([residuals, residuals**2]))
        densities = torch.distributions.Normal(means, variances.sqrt()).log_prob(rows[:, None]).sum(2) + priors.log()
        assert_close(counts[b].double(), members.double() @ shares, rtol=1e-4, atol=1e-5)
        assert_close(sums[b].double(), expected, rtol=1e-4, atol=1e-5 * length)
        assert_close(likelihood[b].double(), densities.logsumexp(1).sum(), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("length", "size"), [(1, 1), (97, 70), (17_000, 5)])
@pytest.mark.parametrize("order", [1, 2])
def test_gradients_equal_those_of_the_literal_sums(length, size, order):
    inputs = [torch.randn(2, length, 3), 2 * torch.randn(size, 3), 0.5 + torch.rand(size, 3), torch.rand(size) + 0.1]
    partitions = [(torch.randint(-1, 2, (2, length)), 2), (torch.randint(-1, 3, (2, length)), 3)]
    members = torch.stack([region == label for region, count in partitions for label in range(count)], 1).double()
    upstream = torch.randn(2, 5, size), torch.randn(2, 5, 2, size, 3)

    def literal(x, means, *rest):
        shares, residuals = torch.stack([encoders.posteriors(rows, means, *rest) for rows in x]), x[:, :, None] - means
        terms = shares[..., None] * torch.stack([residuals, residuals**2])
        return members @ shares, torch.einsum("brn,obnkc->brokc", members, terms)

    def gradients(function, dtype):
        leaves = [part.to(dtype, copy=True).requires_grad_() for part in inputs]
        grads = torch.autograd.grad(function(*leaves), leaves, [g.to(dtype) for g in upstream], create_graph=order == 2)
        return grads if order == 1 else torch.autograd.grad(grads[0].square().sum(), leaves)

    found = gradients(lambda *leaves: mixture_statistics(*leaves, partitions)[:2], torch.float32)
    for ours, expected in zip(found, gradients(literal, torch.float64), strict=True):
        assert (ours - expected).norm() <= 2e-4 * expected.norm() + 1e-4


@pytest.mark.parametrize("width", [3, 8, 17])
def test_nan_does_not_reach_the_next_image_through_the_padding(width):
    x, region = torch.randn(2, 9, width), torch.zeros(2, 9, dtype=torch.int64)
    x[0], region[1, 5:] = torch.nan, -1
    model = torch.randn(4, width), torch.ones(4, width), torch.full((4,), 0.25)
    sums = mixture_statistics(x.requires_grad_(), *model, [(region, 1)])[1]
    assert torch.autograd.grad(sums.sum(), x)[0][1].isfinite().all()


def test_a_label_past_the_end_is_an_error():
    model = torch.randn(4, 3), torch.ones(4, 3), torch.full((4,), 0.25)
    with pytest.raises(ValueError, match="only 2 regions"):
        mixture_statistics(torch.randn(2, 7, 3), *model, [(torch.full((2, 7), 2), 2)])
