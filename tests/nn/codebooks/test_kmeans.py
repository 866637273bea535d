import pytest
import torch
from sklearn import cluster

from ssnet_torch.nn.codebooks.kmeans import KMeans


def blobs(count, clusters, width, spread):
    return spread * torch.randn(clusters, width)[torch.randint(clusters, (count,))] + torch.randn(count, width)


def error(rows, centers):
    return torch.cdist(rows.double(), centers.double()).amin(1).square().sum()


@pytest.mark.parametrize(("count", "spread", "offset"), [(3000, 0.5, 0), (3000, 5, 1e4), (10_000, 2, 0)])
def test_reaches_scikit_learns_error(device, count, spread, offset):
    rows = blobs(count, 24, 16, spread) + offset
    theirs = torch.from_numpy(cluster.KMeans(24, random_state=0).fit(rows.double().numpy()).cluster_centers_)
    ours = KMeans(16, 24).to(device).fit(rows.to(device))
    assert error(rows, ours.centers.cpu()) < 1.01 * error(rows, theirs)


def test_a_rare_far_cluster_gets_a_centre(device):
    rows = torch.cat([torch.randn(50_000, 2), torch.full((1, 2), 1e3)]).to(device)
    assert KMeans(2, 4).to(device).fit(rows).centers.max().item() == pytest.approx(1e3)


@pytest.mark.parametrize("distinct", [1, 3])
def test_fewer_distinct_rows_than_codewords(device, distinct):
    rows = (torch.arange(100, device=device) % distinct)[:, None] * torch.ones(4, device=device)
    codebook = KMeans(4, 8).to(device).fit(rows)
    torch.testing.assert_close(codebook.centers[codebook(rows)], rows)
    assert codebook.centers.isfinite().all()
    assert 0 < codebook.sigma < torch.inf


def test_the_seed_alone_fixes_the_result(device):
    rows = torch.randn(500, 4, device=device)
    first, again, other = (KMeans(4, 8).to(device).fit(rows, seed).centers for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_sigma_follows_the_scale_of_the_rows():
    rows = torch.randn(500, 4)
    assert KMeans(4, 8).fit(1024 * rows).sigma == pytest.approx(1024 * KMeans(4, 8).fit(rows).sigma.item())


def test_leaving_sigma_out_changes_no_centre():
    rows = torch.randn(500, 4)
    quick = KMeans(4, 8, fit_sigma=False).fit(rows)
    assert quick.sigma == 1 and torch.equal(quick.centers, KMeans(4, 8).fit(rows).centers)


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="8 codewords from 5 rows"):
        KMeans(4, 8).fit(torch.randn(5, 4))
    with pytest.raises(ValueError, match="expected 4 features"):
        KMeans(4, 8).fit(torch.randn(50, 1))
    with pytest.raises(RuntimeError, match="not fitted"):
        KMeans(4, 8)(torch.randn(5, 4))
