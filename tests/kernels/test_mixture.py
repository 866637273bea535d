import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.mixture import mixture_statistics
from ssnet_torch.kernels.mixture import sparse_statistics
from tests.reference import encoders


@pytest.mark.parametrize("length", [1, 97, 17_000])
def test_equals_the_literal_sums(length):
    x, model = torch.randn(2, length, 3), (torch.randn(5, 3), 0.5 + torch.rand(5, 3), torch.full((5,), 0.2))
    partitions = [(torch.randint(0, 2, (2, length)), 2), (torch.randint(-1, 3, (2, length)), 3)]
    counts, sums, likelihood = mixture_statistics(x, *model, partitions)

    means, variances, priors = (part.double() for part in model)
    for b, rows in enumerate(x.double()):
        members = torch.stack([region[b] == label for region, count in partitions for label in range(count)])
        shares, residuals = encoders.posteriors(rows, means, variances, priors), rows[:, None] - means
        expected = torch.einsum("rn,nk,onkc->rokc", members.double(), shares, torch.stack([residuals, residuals**2]))
        densities = torch.distributions.Normal(means, variances.sqrt()).log_prob(rows[:, None]).sum(2) + priors.log()
        assert_close(counts[b].double(), members.double() @ shares, rtol=1e-4, atol=1e-5)
        assert_close(sums[b].double(), expected, rtol=1e-4, atol=1e-5 * length)
        assert_close(likelihood[b].double(), densities.logsumexp(1).sum(), rtol=1e-5, atol=0)


def arguments(label):
    regions = torch.full((2, 1, 7), label)
    return torch.randn(2, 7, 3), regions, 2, torch.randn(4, 3), torch.zeros(3), torch.randn(4, 6), torch.randn(4), 1e-6


def test_opcheck():
    torch.library.opcheck(sparse_statistics, arguments(1))


def test_a_label_past_the_end_is_an_error():
    with pytest.raises(ValueError, match="only 2 regions"):
        sparse_statistics(*arguments(2))
