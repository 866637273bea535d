"""What must hold at any shape, tried at seeded random ones."""

import numpy as np
import pytest
import scipy.linalg
import torch

from ssnet_torch import functional as SF
from ssnet_torch import nn

each_seed = pytest.mark.parametrize("seed", range(8))


def draw(seed, device):
    """``(B, N, C)`` float64 rows, and a mask that keeps at least the first of each image."""
    torch.manual_seed(seed)
    x = torch.randn(*(int(torch.randint(1, most, ())) for most in (5, 40, 24)), dtype=torch.float64)
    mask = torch.rand(x.shape[:2]) < 0.8
    mask[:, 0] = True
    return x.to(device), mask.to(device)


def poolings(x):
    means, variances = torch.randn(5, x.shape[2]).to(x), torch.rand(5, x.shape[2]).to(x) + 0.5
    return [
        SF.second_order_max,
        lambda x, mask: SF.second_order_log(x, mask, eps=1e-3),
        SF.second_order_sqrt,
        lambda x, mask: SF.second_order_sqrt(x, mask, iterations=5),
        lambda x, mask: SF.fisher_vector(x, means, variances, x.new_full([5], 0.2), mask),
        lambda x, mask: SF.vlad(x, means, mask=mask),
    ]


@each_seed
def test_pooling_ignores_the_order_of_features_padding_and_batch_mates(seed, device):
    x, mask = draw(seed, device)
    order = torch.randperm(x.shape[1] + 3 * seed)
    padded = torch.nn.functional.pad(x.where(mask[..., None], torch.nan), (0, 0, 0, 3 * seed), value=torch.nan)
    counted = torch.nn.functional.pad(mask, (0, 3 * seed))
    for pool in poolings(x):
        alone = torch.cat([pool(rows[kept][None], None) for rows, kept in zip(x, mask, strict=True)])
        torch.testing.assert_close(pool(padded[:, order], counted[:, order]), alone, atol=1e-5, rtol=1e-5)


@each_seed
def test_gmp_weights_move_with_their_features(seed, device):
    x, mask = draw(seed, device)
    xy, region = torch.rand(*mask.shape, 2).to(x), torch.randint_like(mask, 4, dtype=torch.int64).where(mask, -1)
    order, lambdas = torch.randperm(x.shape[1]), {"lambda1": 1.0, "lambda2": 0.1}
    weights = SF.gmp_weights(x, xy, region, 4, **lambdas)
    torch.testing.assert_close(
        SF.gmp_weights(x[:, order], xy[:, order], region[:, order], 4, **lambdas), weights[:, order]
    )
    torch.testing.assert_close(SF.gmp_weights(x[-1:], xy[-1:], region[-1:], 4, **lambdas), weights[-1:])


@each_seed
def test_second_order_s_fast_paths_equal_the_plain_forms(seed, device):
    x, mask = draw(seed, device)
    upper = np.triu_indices(x.shape[2])
    found = [SF.second_order_max(x, mask), SF.second_order_log(x, mask, eps=1e-3), SF.second_order_sqrt(x, mask)]
    for index, rows in enumerate(image[kept].cpu().numpy() for image, kept in zip(x, mask, strict=True)):
        products = rows[:, :, None] * rows[:, None]
        values, vectors = scipy.linalg.eigh(products.mean(0))
        spectral = [(vectors * f) @ vectors.T for f in (np.log(values + 1e-3), np.sqrt(values.clip(0)))]
        for ours, matrix in zip(found, [products.max(0), *spectral], strict=True):
            np.testing.assert_allclose(ours[index].cpu(), matrix[upper], atol=1e-5)


@each_seed
def test_kernels_of_pyramids_are_symmetric_and_positive_semi_definite(seed, device):
    torch.manual_seed(seed)
    count, channels, height, width = (int(torch.randint(1, most, ())) for most in (40, 9, 12, 12))
    pyramids = SF.spatial_pyramid(torch.randn(count, channels, height, width, dtype=torch.float64, device=device))
    for kernel in (nn.IntersectionKernel(), nn.Chi2Kernel(), nn.LinearKernel()):
        gram = kernel(pyramids, pyramids.clone())
        torch.testing.assert_close(gram, gram.T)
        assert torch.linalg.eigvalsh(gram).min() > -1e-9
    plain = torch.minimum(pyramids[:, None], pyramids[::2]).sum(2)
    torch.testing.assert_close(SF.intersection_kernel(pyramids, pyramids[::2]), plain)
