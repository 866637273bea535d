import colorsys

import numpy as np
import torch
from scipy import ndimage
from skimage.filters import gabor_kernel

from ssnet_torch.functional.features.cells import gabor_texture, hsv_histograms

CORNERS = torch.tensor([[[0, 0], [23, 5], [34, 24]]])


def cells_of(maps):
    return [maps[..., y : y + 6, x : x + 6].reshape(len(maps), 36) for x, y in CORNERS[0].tolist()]


def test_hsv_histograms_count_the_standard_library_s_colours(device):
    image = torch.rand(1, 3, 30, 40, dtype=torch.float64)
    expected = []
    for cell in cells_of(image[0].numpy()):
        hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in cell.T]
        shifted = np.array([((h + 1 / 16) % 1, s, v) for h, s, v in hsv])
        expected.append(np.histogramdd(shifted, (8, 3, 3), [(0, 1)] * 3)[0].flatten() / 36)
    np.testing.assert_allclose(hsv_histograms(image.to(device), CORNERS.to(device), 6)[0].cpu(), expected)


def test_gabor_texture_matches_filtering_with_scikit_image_s_kernels(device):
    image = torch.rand(1, 3, 30, 40, dtype=torch.float64)
    grey = np.tensordot([0.299, 0.587, 0.114], image[0].numpy(), 1)
    kernels = [
        gabor_kernel(1 / length, turn * np.pi / 6, sigma_x=0.56 * length, sigma_y=0.56 * length, n_stds=4)
        for length in (3, 6, 12)
        for turn in range(6)
    ]
    responses = np.abs([ndimage.convolve(grey - grey.mean(), kernel, mode="nearest") for kernel in kernels])
    expected = [np.concatenate([cell.mean(1), cell.std(1)]) for cell in cells_of(responses)]
    found = gabor_texture(image.to(device), CORNERS.to(device), 6)[0].cpu()
    np.testing.assert_allclose(found, expected, rtol=0.03, atol=5e-4)
