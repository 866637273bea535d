"""Codebook learning and encoding, on dense SIFT of the photos that scikit-image ships."""

import importlib.util
import logging

import skimage.data
import torch
import torch.nn.functional as F
from sklearn import cluster, decomposition, mixture
from torch.testing import assert_close

from benchmarks.timing import Case
from ssnet_torch.functional.codebooks.fisher import fisher_vector
from ssnet_torch.functional.codebooks.sparse_code import sparse_code
from ssnet_torch.functional.features.dense_sift import dense_sift
from ssnet_torch.nn.codebooks.dictionary import Dictionary
from ssnet_torch.nn.codebooks.gmm import GaussianMixture
from ssnet_torch.nn.codebooks.kmeans import KMeans
from ssnet_torch.nn.features.pca import PCA
from tests.reference import vlfeat_encoders


def sift_rows(device):
    """30,000 RootSIFT descriptors, reduced to 64 dimensions."""
    photos = [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()]
    rows = torch.cat([dense_sift(torch.from_numpy(p).permute(2, 0, 1)[None], root=True).values[0] for p in photos])
    rows = rows[torch.randperm(len(rows))[:30_000]].to(device)
    return PCA(128, 64, trainable=False).to(device).fit(rows)(rows)


def no_worse(ours, theirs):
    assert ours < theirs + 0.01 * abs(theirs), (ours, theirs)


def gmm(rows, size):
    array, (count, width) = rows.cpu().numpy(), rows.shape
    others = {"scikit-learn": lambda: mixture.GaussianMixture(size, covariance_type="diag", random_state=0).fit(array)}
    # On the CPU, torchgmm is slower than scikit-learn.
    if not rows.is_cpu and importlib.util.find_spec("torchgmm"):
        from torchgmm.bayes import GaussianMixture as TorchGMM

        logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
        trainer = {"accelerator": rows.device.type, "devices": 1, "enable_progress_bar": False}
        others["torchgmm"] = lambda: TorchGMM(size, trainer_params=trainer).fit(rows)

    def agree(ours, theirs):
        # scikit-learn's score is the mean log likelihood, and torchgmm's is its negative.
        loss = -theirs.score(array) if isinstance(theirs, mixture.GaussianMixture) else theirs.score(rows)
        no_worse(-float(ours.log_likelihood(rows).mean()), loss)

    return Case(
        f"GMM fitting, {count:,} x {width}, K={size}",
        lambda: GaussianMixture(width, size, trainable=False).to(rows.device).fit(rows),
        others,
        agree,
        goals={"scikit-learn": 5},
    )


def kmeans(rows, size):
    array, (count, width) = rows.cpu().numpy(), rows.shape

    def error(centers):
        return float(torch.cdist(rows, torch.as_tensor(centers, device=rows.device)).amin(1).square().sum())

    return Case(
        f"K-means, {count:,} x {width}, K={size}",
        lambda: KMeans(width, size, fit_sigma=False, trainable=False).to(rows.device).fit(rows),
        {"scikit-learn": lambda: cluster.KMeans(size, random_state=0).fit(array)},
        lambda ours, theirs: no_worse(error(ours.centers), error(theirs.cluster_centers_)),
    )


def plain_fisher(x, means, variances, priors):
    """Two matrix products, with no N x K x C tensor."""
    powers = torch.cat([x, x * x], dim=2)
    bias = priors.log() - (means * means / variances + variances.log()).sum(1) / 2
    logits = F.linear(powers, torch.cat([means / variances, -0.5 / variances], dim=1), bias)
    # Posteriors small enough to be denormal would slow a CPU down many times.
    posteriors = F.threshold(logits - logits.amax(2, keepdim=True), -30, -torch.inf).softmax(2)
    counts, (sums, squares) = posteriors.sum(1)[..., None], (posteriors.mT @ powers).chunk(2, dim=2)
    first = (sums - counts * means) * variances.rsqrt()
    second = ((squares - 2 * means * sums + counts * means * means) / variances - counts) * 0.5**0.5
    return (torch.stack([first, second], dim=1) * priors.rsqrt()[:, None] / x.shape[1]).flatten(1)


def fisher(rows, batch, count, size):
    width = rows.shape[1]
    model = GaussianMixture(width, size, trainable=False).to(rows.device).fit(rows)
    x = rows[: batch * count].unflatten(0, (batch, count))
    # Flat patches give a component almost no variance, on which the plain form's sums cancel in float32.
    parts = model.means.detach(), model.variances.clamp(min=1e-4), model.priors
    compiled = torch.compile(plain_fisher, dynamic=False)
    others = {"plain, eager": lambda: plain_fisher(x, *parts), "plain, compiled": lambda: compiled(x, *parts)}
    if vlfeat_encoders.LIBRARY is not None:
        images, *arrays = (part.cpu().numpy() for part in (x, *parts))
        others["VLFeat"] = lambda: torch.stack(
            [torch.from_numpy(vlfeat_encoders.vl_fisher(i, *arrays)) for i in images]
        )
    return Case(
        f"Fisher vector, {batch} x {count:,} x {width}, K={size}",
        lambda: fisher_vector(x, *parts),
        others,
        lambda ours, theirs: assert_close(ours.cpu(), theirs.cpu(), atol=1e-3, rtol=1e-3),
        goals={"VLFeat": 5},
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
    awkward = rows[:7001, :45].contiguous()
    yield from (gmm(rows, 128), gmm(awkward, 19), kmeans(rows, 256), kmeans(awkward, 37))
    yield from (fisher(rows, 1, 10_000, size) for size in (128, 256))
    yield fisher(awkward, 7, 999, 37)
    yield sparse(rows)
