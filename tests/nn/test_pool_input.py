"""Pools take tokens, bags and video, and a weight for each cell."""

import pytest
import torch
from torch.testing import assert_close

from ssnet_torch import fit, nn
from tests.nn.cases import C
from tests.nn.layers import POOLS, fitted

NAMES = [name for name in POOLS if not name.startswith(("SSNet", "Spatial"))]
each_pool = pytest.mark.parametrize("name", NAMES)


@each_pool
def test_video_and_shuffled_tokens_equal_the_same_cells_as_a_map(name, device):
    pool, video = fitted(name, device).layer, torch.randn(2, C, 2, 3, 4, device=device)
    weights, order = torch.rand(2, 2, 3, 4, device=device), torch.randperm(24)
    mask = weights > 0.2
    for extra in ([], [mask], [None, weights], [mask, weights]):
        expected = pool(video.flatten(2, 3), *(x if x is None else x.flatten(1, 2) for x in extra))
        tokens = pool(video.flatten(2).mT[:, order], *(x if x is None else x.flatten(1)[:, order] for x in extra))
        assert_close([pool(video, *extra), tokens], [expected] * 2, atol=1e-4, rtol=0)


@each_pool
@pytest.mark.parametrize("counts", [[2, 0, 1], [1, 3, 0, 2, 1, 1, 0, 4, 1]], ids=["few", "many"])
@pytest.mark.parametrize("training", [False, True])
def test_a_weight_equals_as_many_copies(name, counts, training, device):
    pool, counts = fitted(name, device).layer, torch.tensor(counts, device=device)
    x = torch.randn(2, len(counts), C, device=device)
    x[:, counts == 0] = torch.nan
    with torch.set_grad_enabled(training):
        assert_close(pool(x, weights=counts.expand(2, -1)), pool(x.repeat_interleave(counts, 1)), atol=1e-4, rtol=0)


@each_pool
def test_gradients_reach_the_weights(name, device):
    pool = fitted(name, device).layer.double()
    x, weights = (torch.rand(shape, device=device).double().add(0.1).requires_grad_() for shape in [(2, 8, C), (2, 8)])
    mask = torch.arange(16, device=device).view(2, 8) % 5 > 0
    assert torch.autograd.gradcheck(lambda x, w: pool(x, mask, w), (x, weights), fast_mode=True, nondet_tol=1e-10)
    output = pool(x, weights=0 * weights)
    assert not output.any()
    assert not any(part.any() for part in torch.autograd.grad(output.sum(), (x, weights), materialize_grads=True))


@pytest.mark.parametrize("name", ["SecondOrderPool", "GeneralizedMaxPool", "GeMPool", "FisherPool", "VLADPool"])
def test_weighted_bags_export_and_a_negative_weight_never_gives_a_number(name):
    pool, x, weights = fitted(name, "cpu").layer, torch.randn(2, 8, C), torch.rand(2, 8)
    exported, expected = torch.export.export(pool, (x, None, weights)).module(), pool(x, None, weights)
    weights[0, 3] = -0.1
    found = exported(x, None, weights)
    assert found[0].isnan().all()
    assert_close(found[1], expected[1], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="must not be negative"):
        pool(x, None, weights)
    with pytest.raises(ValueError, match=r"Expected weights of shape \(2, 8\)"):
        pool(x, None, weights[0])


@pytest.mark.parametrize("labelled", [False, True])
def test_ssnet_ignores_the_order_of_tokens_and_their_padding(labelled, device):
    pool, x = fitted("SSNetPool", device).layer, torch.randn(2, 30, C, device=device)
    labels, scores, order = (
        torch.randint(2, (2, 30), device=device),
        torch.rand(2, 2, device=device),
        torch.randperm(30),
    )
    mask = (torch.arange(30, device=device) < 24).expand(2, -1)
    expected = pool(x[:, :24], None, *([labels[:, :24], scores] if labelled else []))
    x[:, 24:] = torch.nan
    found = pool(x[:, order], mask[:, order], *([labels[:, order], scores] if labelled else []))
    assert_close(found, expected, atol=1e-4, rtol=0)
    assert_close(found.norm(dim=1), x.new_ones(2))


@pytest.mark.parametrize("kind", [nn.SecondOrderPool, nn.SSNetPool, nn.FisherPool, nn.VLADPool])
@pytest.mark.parametrize("tokens", [False, True])
def test_fitting_sees_just_the_cells_inside_the_mask(kind, tokens):
    x, mask = torch.randn(8, C, 3, 5) + 2, torch.rand(8, 3, 5) > 0.3
    x = torch.where(mask[:, None], x, torch.nan)
    batch = (x.flatten(2).mT, mask.flatten(1)) if tokens else (x, mask)
    pool = fit(kind(C, 3), [batch], progress=False)
    assert all(part.is_fitted for part in pool.modules() if isinstance(part, nn.Fittable))
    assert pool(*batch).isfinite().all()
    if kind in (nn.SecondOrderPool, nn.SSNetPool):
        assert_close(pool.reduce.mean, x.nanmean((0, 2, 3)))
