"""Fisher vectors of dense SIFT of the photos that scikit-image ships."""

import skimage.data
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.timing import Case
from ssnet_torch.functional.codebooks.fisher import fisher_vector
from ssnet_torch.functional.features.dense_sift import dense_sift
from ssnet_torch.nn.codebooks.gmm import GaussianMixture
from ssnet_torch.nn.features.pca import PCA
from tests.reference import vlfeat_encoders


def sift_rows(device):
    """30,000 RootSIFT descriptors, reduced to 64 dimensions."""
    photos = [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()]
    rows = torch.cat([dense_sift(torch.from_numpy(p).permute(2, 0, 1)[None], root=True).values[0] for p in photos])
    rows = rows[torch.randperm(len(rows))[:30_000]].to(device)
    return PCA(128, 64, trainable=False).to(device).fit(rows)(rows)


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


def case(device: torch.device, large: bool) -> Case:
    batch, count, size = (3, 10_000, 256) if large else (1, 1000, 64)
    rows = sift_rows(device)
    width = rows.shape[1]
    model = GaussianMixture(width, size, trainable=False).to(rows.device).fit(rows)
    x = rows[: batch * count].unflatten(0, (batch, count))
    # Flat patches give a component almost no variance, on which the plain form's sums cancel in float32.
    parts = model.means.detach(), model.variances.clamp(min=1e-4), model.priors
    compiled = torch.compile(plain_fisher, dynamic=False)
    others = {"plain torch": lambda: plain_fisher(x, *parts), "plain torch, compiled": lambda: compiled(x, *parts)}
    if vlfeat_encoders.LIBRARY is not None:
        images, *arrays = (part.cpu().numpy() for part in (x, *parts))
        others["VLFeat"] = lambda: torch.stack(
            [torch.from_numpy(vlfeat_encoders.vl_fisher(i, *arrays)) for i in images]
        )
    return Case(
        f"Fisher vector, B={batch} N={count:,} C={width} K={size}",
        lambda: fisher_vector(x, *parts),
        others,
        lambda ours, theirs: assert_close(ours.cpu(), theirs.cpu(), atol=1e-3, rtol=1e-3),
    )
