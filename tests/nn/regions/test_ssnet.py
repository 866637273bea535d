import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.core.local_features import flatten_maps
from ssnet_torch.nn import SSNetPool, WeightedSecondOrder
from tests.nn.cases import features, fields
from tests.reference import ssnet as reference

PAPER = {"singles": 0, "saliency_floor": 1, "coordinates": 0}
SETTINGS = {
    "paper": (PAPER | {"unit": False, "mode": "max"}, PAPER | {"unit_length": False, "mode": "max"}),
    "log": ({"mode": "log", "saliency_floor": 0}, {"mode": "log", "saliency_floor": 0}),
    "exact": ({"iterations": None, "alpha": 0.75}, {"alpha": 0.75}),
    "singles": ({"singles": 1}, {"singles": 1}),
    "means": ({"gmp": False, "singles": 0.2}, {"lambdas": None, "singles": 0.2}),
    "lambdas": ({"lambda1": 2, "lambda2": 3, "sigma": 0.5}, {"lambdas": (2, 3, 0.5)}),
    "first_order": ({"second_order": False}, {"first_order": True}),
}
each_setting = pytest.mark.parametrize("name", SETTINGS)


@each_setting
def test_each_setting_does_what_it_says(name, device):
    x = torch.randn(1, 11, 5, dtype=torch.float64)
    x[0, 4] = 0
    ours, literal = SETTINGS[name]
    expected = reference.weighted_second_order(x[0], *fields(x[0], "xy", "region", "weight", "scale"), **literal)
    assert_close(
        WeightedSecondOrder(5, 4, **{"iterations": 12} | ours).to(device)(features(x.to(device)))[0].cpu(),
        expected,
        rtol=0,
        atol=1e-9,
    )


@each_setting
def test_blocks_pool_as_the_same_regions_given_as_labels(name, device):
    pool, maps = SSNetPool(5, num_regions=9, **SETTINGS[name][0]).to(device), torch.randn(2, 5, 3, 5, device=device)
    labels, mask = reference.blocks(3, 5).view(1, 3, 5).expand(2, -1, -1).to(device), torch.ones_like(maps[:, 0]).bool()
    mask[0, 1, 1:4] = mask[1, :2, 2:4] = False
    assert_close(pool(maps, mask), pool(maps, mask, labels))


@pytest.mark.parametrize("saliency", [None, 0.0, 5.0])
def test_one_region_and_even_saliency(saliency, device):
    maps, labels = torch.randn(1, 5, 3, 4, dtype=torch.float64), torch.zeros(1, 7, 7, dtype=torch.int32, device=device)
    expected = reference.weighted_second_order(*reference.cells(maps[0]), torch.zeros(12))
    scores = None if saliency is None else torch.full((1, 1), saliency, device=device)
    assert_close(
        SSNetPool(5, saliency_floor=0, iterations=12).to(device)(maps.to(device), None, labels, scores)[0].cpu(),
        expected,
    )


def test_no_salient_feature_gives_zeros(device):
    placed = features(torch.randn(2, 6, 5, device=device, requires_grad=True))
    pooled = WeightedSecondOrder(5, 4, saliency_floor=0).to(device)(placed.replace(weight=0 * placed.weight))
    assert not pooled.any() and not torch.autograd.grad(pooled.sum(), placed.values)[0].any()


def test_gradients_reach_the_saliency(device):
    pool, maps = SSNetPool(3).to(device), torch.randn(2, 3, 3, 3, dtype=torch.float64, device=device)
    labels, scores = torch.randint(4, (2, 3, 3), device=device), torch.rand(2, 4, dtype=torch.float64, device=device)
    assert torch.autograd.gradcheck(lambda scores: pool(maps, None, labels, scores), scores.requires_grad_())


def test_a_compact_width():
    pooled = SSNetPool(8, 6, out_features=10)(torch.randn(2, 8, 3, 3))
    assert_close(pooled.norm(dim=1), torch.ones(2))
    assert pooled.shape == (2, 10)


def test_mistakes_are_named():
    pool, maps, labels = SSNetPool(4), torch.ones(2, 4, 3, 3), torch.zeros(2, 6, 6, dtype=torch.int64)
    with pytest.raises(ValueError, match="needs their labels"):
        pool(maps, saliency=torch.ones(2, 1))
    with pytest.raises(ValueError, match=r"saliency of shape \(2, R\)"):
        pool(maps, None, labels, torch.ones(2, 6, 6))
    with pytest.raises(ValueError, match=r"labels \(B, H, W\)"):
        pool(maps, None, labels[0])
    with pytest.raises(ValueError, match="no regions"):
        WeightedSecondOrder(4, 1)(flatten_maps(maps))
    with pytest.raises(ValueError, match="expected 5 features"):
        WeightedSecondOrder(5, 4)(features(torch.ones(1, 3, 4)))
    with pytest.raises(ValueError, match=r"in \[0, 1\]"):
        SSNetPool(4, singles=2)
