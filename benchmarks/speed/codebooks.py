"""Codebook learning and encoding, on dense SIFT of the photos that scikit-image ships."""

import skimage.data
import torch
import torch.nn.functional as F
from sklearn import cluster, decomposition, mixture
from torch.testing import assert_close

from benchmarks.timing import Case
from ssnet_torch.functional.dense_sift import dense_sift
from ssnet_torch.functional.fisher import fisher_vector
from ssnet_torch.functional.sparse_code import sparse_code
from ssnet_torch.nn.dictionary import Dictionary
from ssnet_torch.nn.gmm import GaussianMixture
from ssnet_torch.nn.kmeans import KMeans
from ssnet_torch.nn.pca import PCA
from tests.reference import vlfeat_encoders


def sift_rows(device):
    """30,000 RootSIFT descriptors, reduced to 64 dimensions."""
    photos = [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()]
    rows = torch.cat([dense_sift(torch.from_numpy(p).permute(2, 0, 1)[None], root=True).values[0] for p in photos])
    rows = rows[torch.randperm(len(rows))[:30_000]].to(device)
    return PCA(128, 64, trainable=False).to(device).fit(rows)(rows)


def no_worse(ours, theirs):
    assert ours < theirs + 0.01 * abs(theirs), (ours, theirs)


def fitting(rows):
    array = rows.cpu().numpy()

    def error(centers):
        return float(torch.cdist(rows, torch.as_tensor(centers, device=rows.device)).amin(1).square().sum())

    yield Case(
        "GMM fitting, 30,000 x 64, K=128",
        lambda: GaussianMixture(64, 128, trainable=False).to(rows.device).fit(rows),
        {"scikit-learn": lambda: mixture.GaussianMixture(128, covariance_type="diag", random_state=0).fit(array)},
        lambda ours, theirs: no_worse(-float(ours.log_likelihood(rows).mean()), -theirs.score(array)),
    )
    yield Case(
        "k-means, 30,000 x 64, K=256",
        lambda: KMeans(64, 256, trainable=False).to(rows.device).fit(rows),
        {"scikit-learn": lambda: cluster.KMeans(256, random_state=0).fit(array)},
        lambda ours, theirs: no_worse(error(ours.centers), error(theirs.cluster_centers_)),
    )


def fisher(rows, size):
    model = GaussianMixture(64, size, trainable=False).to(rows.device).fit(rows)
    x, parts = rows[:10_000], (model.means.detach(), model.variances, model.priors)
    arrays = [part.cpu().numpy() for part in (x, *parts)]
    return Case(
        f"Fisher vector, 10,000 x 64, K={size}",
        lambda: fisher_vector(x[None], *parts)[0],
        {"VLFeat": lambda: torch.from_numpy(vlfeat_encoders.vl_fisher(*arrays))},
        lambda ours, theirs: assert_close(ours.cpu(), theirs, atol=1e-3, rtol=1e-3),
    )


def sparse(rows):
    rows = F.normalize(rows)
    x, atoms = rows[:500], Dictionary(64, 1000, iterations=2, trainable=False).to(rows.device).fit(rows[-10_000:]).atoms
    arrays = x.cpu().numpy(), atoms.cpu().numpy()

    def objective(codes):
        codes = torch.as_tensor(codes).to(x)
        return float(0.5 * (x - codes @ atoms).square().sum() + 0.15 * codes.abs().sum())

    return Case(
        "Sparse coding, 500 x 64, K=1000",
        lambda: sparse_code(x[None], atoms, 0.15)[0],
        {
            f"scikit-learn {method}": lambda method=method: decomposition.sparse_encode(
                *arrays, algorithm=method, alpha=0.15
            )
            for method in ("lasso_lars", "lasso_cd")
        },
        lambda ours, theirs: no_worse(objective(ours), objective(theirs)),
    )


def cases(device):
    rows = sift_rows(device)
    yield from fitting(rows)
    if vlfeat_encoders.LIBRARY is not None:
        yield from (fisher(rows, size) for size in (128, 256))
    yield sparse(rows)
