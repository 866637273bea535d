import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.core.local_features import flatten_maps, join_images, join_scales
from ssnet_torch.functional.pyramids.match_kernels import intersection_kernel
from ssnet_torch.functional.pyramids.pyramid import feature_pyramid, spatial_pyramid
from tests.reference import pyramid as reference


def expected_pyramid(one_map):
    return torch.cat([reference.level_histogram(one_map, level) / share for level, share in enumerate([4, 4, 2])])


@pytest.mark.parametrize("levels", [1, 2, 3, 4])
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (7, 13), (8, 8)])
def test_intersection_is_equation_3(size, levels, device):
    a, b = (torch.randn(n, 20, *shape, dtype=torch.float64, device=device) for n, shape in [(2, size), (3, (5, 6))])
    gram = intersection_kernel(spatial_pyramid(a, levels), spatial_pyramid(b, levels))
    assert_close(gram.cpu(), reference.dspmk_gram(a, b, levels))


def test_a_padded_map_equals_the_map_alone(device):
    maps = torch.randn(2, 3, 64, 53, device=device).contiguous(memory_format=torch.channels_last)
    mask = torch.zeros(2, 64, 53, dtype=torch.bool, device=device)
    mask[0, :37], mask[1, :, 5:45] = True, True
    padded = torch.where(mask[:, None], maps, torch.nan).requires_grad_()
    pyramids = spatial_pyramid(padded, mask=mask)
    expected = torch.stack([expected_pyramid(maps[0, :, :37]), expected_pyramid(maps[1, :, :, 5:45])])
    assert_close(pyramids.cpu(), expected.float(), rtol=1e-5, atol=1e-8)
    pyramids.square().sum().backward()
    assert padded.grad.isfinite().all()
    assert not padded.grad[padded.isnan()].any()


def test_features_of_several_sizes_and_scales(device):
    small, large = (torch.rand(1, 3, *size, dtype=torch.float64, device=device) for size in [(3, 5), (6, 10)])
    sizes = join_images([flatten_maps(small), flatten_maps(large)], [[0], [1]])
    assert_close(feature_pyramid(sizes).cpu(), torch.stack([expected_pyramid(small[0]), expected_pyramid(large[0])]))
    scales = join_scales([flatten_maps(small), flatten_maps(large)])
    both = large + small.repeat_interleave(2, 2).repeat_interleave(2, 3) / 4
    assert_close(feature_pyramid(scales)[0].cpu(), expected_pyramid(both[0]))
    first = scales.replace(mask=scales.scale == 0)
    assert_close(feature_pyramid(first)[0].cpu(), expected_pyramid(small[0]))


def test_gradcheck(device):
    maps = torch.randn(2, 2, 3, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(spatial_pyramid, maps)


def test_no_levels_is_an_error():
    with pytest.raises(ValueError, match="at least one level"):
        spatial_pyramid(torch.ones(1, 1, 2, 2), levels=0)
