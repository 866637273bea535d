import numpy as np
import torch
from scipy import ndimage

from ssnet_torch.functional.features.keypoints import dog_keypoints, filter_keypoints


def test_key_points_are_scipy_s_scale_space_extrema(device):
    images = torch.nn.functional.interpolate(torch.rand(2, 3, 9, 12, dtype=torch.float64), (37, 53), mode="bicubic")
    for image, found in zip(images.numpy(), dog_keypoints(images.to(device)).cpu().numpy(), strict=True):
        grey = np.tensordot([0.299, 0.587, 0.114], image, 1)
        sigmas = 0.8 * np.sqrt(2) ** np.arange(6)
        blurs = [ndimage.gaussian_filter(grey, s, mode="nearest", radius=int(np.ceil(3 * s))) for s in sigmas]
        dog = np.diff(blurs, axis=0)
        peaks = (dog == ndimage.maximum_filter(dog, 3)) & (dog > 0.01)
        pits = (dog == ndimage.minimum_filter(dog, 3)) & (dog < -0.01)
        expected = np.pad((np.abs(dog) * (peaks | pits))[1:-1, 1:-1, 1:-1].max(0), 1)
        assert np.count_nonzero(expected) > 5
        np.testing.assert_allclose(found, expected, atol=1e-7)


def test_the_filter_ranks_by_its_formula(device):
    strength = torch.rand(1, 20, 32, dtype=torch.float64) * (torch.rand(1, 20, 32) < 0.05)
    points = [(x, y) for y, x in strength[0].nonzero().tolist()]

    def importance(point):
        x, y = point
        near = sum(strength[0, v, u] ** 0.5 * np.exp(-((x - u) ** 2 + (y - v) ** 2) / 2 / 4**2) for u, v in points)
        return near * np.exp(-3 * (((x + 0.5) / 32 - 0.5) ** 2 + ((y + 0.5) / 20 - 0.5) ** 2))

    kept, mask = filter_keypoints(strength.to(device), 1000, center_bias=3)
    assert kept.shape == (1, 640, 2)
    assert [tuple(point) for point in kept[mask].tolist()] == sorted(points, key=importance, reverse=True)


def test_a_plain_image_has_no_key_points(device):
    assert not filter_keypoints(dog_keypoints(torch.full((1, 3, 20, 20), 0.7, device=device)), 5)[1].any()
