import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ssnet_torch.functional import intersection_kernel
from ssnet_torch.functional.core.local_features import LocalFeatures, flatten_maps, join_scales
from ssnet_torch.functional.pyramids.pyramid import spatial_pyramid
from ssnet_torch.models.fitting.driver import fit
from ssnet_torch.nn.pyramids.pyramid import PyramidPool, ScalePyramids, SpatialPyramidMatchKernel, SpatialPyramidPool
from tests.reference import pyramid as reference
from tests.reference.pyramid import dspmk_gram


@pytest.fixture(params=["pool", "prototypes"])
def pool(request, device):
    return (SpatialPyramidPool(3) if request.param == "pool" else SpatialPyramidMatchKernel(3, 3, 5)).to(device)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_bad_empty_and_zero_images_keep_to_themselves(pool, bad, device):
    maps, mask = torch.randn(4, 3, 5, 6, device=device), torch.ones(4, 5, 6, dtype=torch.bool, device=device)
    maps[1, 0, 0, 0], mask[2], maps[3] = bad, False, 0
    pooled = pool(maps.requires_grad_(), mask)
    assert_close(pooled[:1], pool(maps[:1]), rtol=1e-4, atol=1e-4)
    assert pooled[1].isnan().all()
    pooled.backward(torch.randn_like(pooled))
    assert maps.grad[0].isfinite().all()
    assert not (pooled[2:].any() or maps.grad[2:].any())


def test_the_pool_is_the_scaled_root_of_the_histograms(device):
    maps = torch.randn(1, 6, 5, 7, dtype=torch.float64, device=device)
    histograms = torch.cat([reference.level_histogram(maps[0], level) / 2 for level in range(2)])
    assert_close(SpatialPyramidPool(6, levels=2)(maps)[0].cpu(), (6 * histograms).sqrt())


def test_gram_is_equation_3(device):
    a, b = torch.randn(3, 4, 5, 7, device=device), torch.randn(2, 4, 9, 3, device=device)
    layer = SpatialPyramidMatchKernel(4, num_prototypes=0)
    assert_close(layer.gram(a, b).cpu(), reference.dspmk_gram(a, b).float())
    assert_close(layer.gram(a).cpu(), reference.dspmk_gram(a, a).float())
    assert not list(layer.parameters())
    with pytest.raises(ValueError, match="no prototypes"):
        layer(a)


def test_prototypes_learn_from_a_random_start_and_stay_pyramids(device):
    labels = torch.arange(32, device=device) % 4
    maps = torch.rand(32, 4, 4, 4, device=device) + 0.5 * F.one_hot(labels)[..., None, None]
    layer = SpatialPyramidMatchKernel(4, num_prototypes=4).to(device)
    optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(layer(maps), labels).backward()
        optimizer.step()
    assert layer(maps).argmax(1).tolist() == labels.tolist()
    prototypes = layer.prototypes()
    assert_close(prototypes, spatial_pyramid(prototypes[:, -64:].view(4, 4, 4, 4).permute(0, 3, 1, 2)))


@pytest.mark.parametrize("count", [4, 9])
def test_fit_starts_from_the_images(count, device):
    maps = torch.randn(6, 8, 4, 4, device=device) ** 3
    layer = SpatialPyramidMatchKernel(8, num_prototypes=count, standardize=False).to(device)
    best = fit(layer, maps.split(2), progress=False)(maps).max(0)
    halfway = (spatial_pyramid(maps)[best.indices] + spatial_pyramid(torch.ones_like(maps[:1]))) / 2
    assert (layer.prototypes() - halfway).abs().sum(1).max() < 0.15
    assert len(best.indices.unique()) == min(count, 6)
    assert len(layer.prototypes().unique(dim=0)) == count


@pytest.fixture
def features(device):
    """Red at the top left facing right, grey at the top right facing left, blue below it facing right, and padding."""
    fields = {
        "values": [[1.0], [2.0], [5.0], [math.nan]],
        "xy": [[0.1, 0.1], [0.9, 0.1], [1.0, 0.8], [math.nan] * 2],
        "mask": [True, True, True, False],
        "angle": [0.1, 3.0, 6.2, math.nan],
        "color": [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.0, 0.0, 1.0], [math.nan] * 3],
    }
    return LocalFeatures(**{name: torch.tensor([value], device=device) for name, value in fields.items()})


@pytest.mark.parametrize(
    ("levels", "reduce", "expected"),
    [
        ((1, 0, 1), "mean", [8 / 3]),
        ((2, 1, 1), "mean", [8 / 3, 1, 2, 0, 5]),
        (((1, 3), 1, 1), "max", [5, 1, 0, 2, 0, 0, 0, 0, 0, 5]),
        ((1, 3, 1), "mean", [8 / 3, 3, 2, 3, 0, 2, 0]),
        ((1, 1, 2), "mean", [8 / 3, 0, 3.5, 1, 5, 2, 1]),
        ((2, 2, 2), "max", [5, 1, 2, 0, 5, 5, 2, 0, 5, 1, 5, 2, 1]),
    ],
)
def test_pyramids_alone_and_combined(features, levels, reduce, expected):
    pool = PyramidPool(1, spatial_levels=levels[0], angle_levels=levels[1], color_levels=levels[2], reduce=reduce)
    assert pool(features)[0].tolist() == pytest.approx(expected)
    assert pool.out_features == sum(count for _, count in pool.partitions(features)) == len(expected)


def test_pyramid_pool_compiles_and_differentiates(features):
    pool = PyramidPool(1, angle_levels=2, color_levels=2, reduce="max")
    assert_close(torch.compile(pool, fullgraph=True, backend="aot_eager")(features), pool(features))
    values = features.values.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: pool(features.replace(values=x)), values)


@pytest.mark.parametrize("field", ["angle", "color"])
def test_a_missing_field_is_named(features, field):
    with pytest.raises(ValueError, match=f"`{field}`"):
        PyramidPool(1, **{f"{field}_levels": 2})(features.replace(**{field: None}))


def test_intersections_are_the_mean_of_each_scales_kernel(device):
    scales = [torch.randn(3, 4, *size, device=device) for size in ((5, 7), (3, 2))]
    pool = ScalePyramids(4, 2)
    pyramids = pool(join_scales([flatten_maps(maps) for maps in scales]))
    assert pyramids.shape == (3, pool.out_features)
    assert_close(intersection_kernel(pyramids, pyramids).cpu(), sum(dspmk_gram(x, x) for x in scales).float() / 2)


def test_features_without_scales_are_one_scale(device):
    features = flatten_maps(torch.rand(2, 4, 3, 5, device=device))
    assert_close(ScalePyramids(4, 1)(features), ScalePyramids(4, 1)(join_scales([features])))
