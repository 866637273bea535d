import pytest
import torch
from sklearn import mixture

from ssnet_torch.nn.codebooks.gmm import GaussianMixture
from tests.nn.codebooks.test_kmeans import blobs

AWKWARD = {
    "plain": lambda rows: rows,
    "constant column": lambda rows: rows.index_fill(1, torch.tensor(2), 7.0),
    "half duplicated": lambda rows: rows[:1500].repeat(2, 1),
    "half one row": lambda rows: torch.cat([rows[:1500], rows[-1].expand(1500, -1)]),
    "offset": lambda rows: rows + 1e4,
    "all": lambda rows: AWKWARD["half one row"](AWKWARD["constant column"](rows)) + 1e4,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_reaches_scikit_learns_likelihood(device, name):
    rows = AWKWARD[name](blobs(3000, 8, 10, 3))
    centred = (rows.double() - rows.double().mean(0)).numpy()
    theirs = mixture.GaussianMixture(8, covariance_type="diag", random_state=0).fit(centred).score(centred)
    ours = GaussianMixture(10, 8).to(device).fit(rows.to(device)).cpu().double()
    components = torch.distributions.Normal(ours.means, ours.variances.sqrt())
    expected = (components.log_prob(rows.double()[:, None]).sum(2) + ours.priors.log()).logsumexp(1)
    assert expected.mean() > theirs - 0.01 * abs(theirs)
    torch.testing.assert_close(ours.log_likelihood(rows.double()), expected)


@pytest.mark.parametrize("distinct", [1, 3])
def test_fewer_distinct_rows_than_components(device, distinct):
    rows = (torch.arange(100, device=device) % distinct)[:, None] * torch.ones(4, device=device)
    model = GaussianMixture(4, 8).to(device).fit(rows)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    torch.testing.assert_close(model(rows) @ model.means, rows)


def test_stays_valid_under_training(device):
    rows = torch.randn(200, 3, device=device)
    model = GaussianMixture(3, 4).to(device).fit(rows)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e3)
    (model.variances.sum() + model.priors[0]).backward()
    optimizer.step()
    assert model.variances.min() > 0
    assert model.priors.sum().item() == pytest.approx(1)


def test_fitting_inside_autocast_changes_nothing(device):
    rows = torch.randn(300, 4, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        inside = GaussianMixture(4, 3).to(device).fit(rows)
    assert torch.equal(inside.means, GaussianMixture(4, 3).to(device).fit(rows).means)


def test_too_few_rows_is_an_error_with_both_numbers():
    with pytest.raises(ValueError, match="8 codewords from 5 rows"):
        GaussianMixture(4, 8).fit(torch.randn(5, 4))
