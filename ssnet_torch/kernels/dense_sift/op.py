"""Upright dense SIFT on the CPU as one operator, for when no gradient is wanted."""

from torch import Tensor

from ssnet_torch.kernels.operators import operator


@operator
def upright_sift(
    images: Tensor, mix: Tensor, windows: Tensor, step: int, bin_size: int, root: bool, min_contrast: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Descriptors ``(B, N, P * 128)``, the patches' orientation histograms ``(B, N, 8)`` and colours ``(B, N, 3)``.

    Args:
        images: ``(B, 3, H, W)`` float32.
        mix: ``(P, 3)``, the planes to describe as sums of R, G and B. The histograms are those of the first.
        windows: ``(2, 16)``, the cells' weights in the descriptor and in the histogram.
    """
    from ssnet_torch.kernels.dense_sift.cpu import describe_images
    from ssnet_torch.kernels.threads import parallel_for

    results = _allocate(images, mix, windows, step, bin_size, root, min_contrast)
    parallel_for(describe_images, len(images), images, mix, windows, *results, step, bin_size, root, min_contrast)
    return results


@upright_sift.register_fake
def _allocate(
    images: Tensor, mix: Tensor, windows: Tensor, step: int, bin_size: int, root: bool, min_contrast: float
) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = (grid_length(side, step, bin_size) for side in images.shape[2:])
    shape = (images.shape[0], rows * columns)
    return images.new_empty(*shape, 128 * mix.shape[0]), images.new_empty(*shape, 8), images.new_empty(*shape, 3)


def grid_length(side: int, step: int, bin_size: int) -> int:
    """How many descriptors fit along a side, with the centres of all their cells inside the image."""
    return (side - 1 - 3 * bin_size) // step + 1
