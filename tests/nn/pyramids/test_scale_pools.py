import torch
from torch.testing import assert_close

from ssnet_torch.functional import intersection_kernel
from ssnet_torch.functional.core.local_features import flatten_maps, join_scales
from ssnet_torch.nn.pyramids.pyramid import ScalePyramids
from tests.reference.pyramid import dspmk_gram


def test_intersections_are_the_mean_of_each_scales_kernel(device):
    scales = [torch.randn(3, 4, *size, device=device) for size in ((5, 7), (3, 2))]
    pool = ScalePyramids(4, 2)
    pyramids = pool(join_scales([flatten_maps(maps) for maps in scales]))
    assert pyramids.shape == (3, pool.out_features)
    assert_close(intersection_kernel(pyramids, pyramids).cpu(), sum(dspmk_gram(x, x) for x in scales).float() / 2)


def test_features_without_scales_are_one_scale(device):
    features = flatten_maps(torch.rand(2, 4, 3, 5, device=device))
    assert_close(ScalePyramids(4, 1)(features), ScalePyramids(4, 1)(join_scales([features])))
