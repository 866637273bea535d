import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ssnet_torch.models.fitting.driver import fit
from ssnet_torch.nn.codebooks.assignment import LLC
from ssnet_torch.nn.codebooks.fisher import FisherVector
from ssnet_torch.nn.codebooks.reduced_codes import ReducedCodes
from ssnet_torch.nn.codebooks.vlad import VLAD


def best_energy(codes, count):
    return torch.linalg.svdvals(codes)[:count].square().sum()


@pytest.mark.parametrize("kind", [FisherVector, VLAD])
def test_keeps_the_energy_that_dense_pca_keeps(device, kind):
    x = torch.randn(4, 500, 8, device=device) * torch.linspace(0.5, 2, 8, device=device)
    reduced = fit(ReducedCodes(kind(8, 12), 20).to(device), [x], progress=False)
    assert_close(reduced.projection.T @ reduced.projection, torch.eye(20, device=device), atol=1e-4, rtol=0)
    codes = reduced.encoder(x)
    exact = codes @ reduced.projection
    assert exact.square().sum() > 0.995 * best_energy(codes.flatten(0, 1), 20)
    # The only difference is the posteriors under min_share, of which these overlapping Gaussians give many.
    assert (reduced(x) - exact).norm() < 0.03 * exact.norm()


def test_components_of_pooled_codes(device):
    x = torch.randn(30, 40, 4, device=device) + torch.randn(30, 1, 4, device=device)
    reduced = fit(ReducedCodes(FisherVector(4, 5), 6, bands=2).to(device), [x], progress=False)
    halves = F.normalize(reduced.encoder(x).view(60, 20, -1).mean(1))
    assert_close((halves @ reduced.projection).square().sum(), best_energy(halves, 6), atol=0, rtol=1e-4)


def test_fewer_rows_than_components_keeps_all_of_them(device):
    reduced = ReducedCodes(FisherVector(4, 5, random_start=True), 20, min_share=0).to(device)
    x = torch.randn(1, 6, 4, device=device)
    assert_close(reduced.fit(x[0])(x).norm(dim=2), reduced.encoder(x).norm(dim=2), atol=0, rtol=1e-3)


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="FisherVector or VLAD"):
        ReducedCodes(LLC(4, 8), 2)
    with pytest.raises(ValueError, match="width 32 to 33"):
        ReducedCodes(VLAD(4, 8), 33)
    with pytest.raises(RuntimeError, match="KMeans is not fitted"):
        ReducedCodes(VLAD(4, 8), 3).fit(torch.randn(50, 4))
