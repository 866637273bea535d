"""Superpixels by simple linear iterative clustering (Achanta et al., 2012)."""

import torch
from torch import Tensor

from ssnet_torch.functional.features.images import as_floats, check_range
from ssnet_torch.kernels.slic import op

BACKENDS = {"native": op.slic, "fast-slic": op.fast_slic}


def as_rgb(images: Tensor) -> Tensor:
    """``(B, 3, H, W)`` floats of at least single precision, from RGB or grey images that are floats or uint8."""
    if images.ndim != 4 or images.shape[1] not in (1, 3) or images.shape[2] == 0 or images.shape[3] == 0:
        raise ValueError(f"Expected images of shape (B, 3, H, W) or (B, 1, H, W), got {tuple(images.shape)}.")
    if images.dtype != torch.uint8 and not images.is_floating_point():
        raise ValueError(f"Expected images as uint8 or as floats in [0, 1], got {images.dtype}.")
    return as_floats(images).expand(-1, 3, -1, -1)


def check_settings(num_segments: int, compactness: float, backend: str) -> None:
    """Raise unless :func:`slic` can work with these."""
    if num_segments < 1 or not compactness > 0:
        raise ValueError(f"SLIC needs num_segments >= 1 and compactness > 0, got {num_segments} and {compactness}.")
    if backend not in BACKENDS:
        raise ValueError(f"Unknown SLIC backend {backend!r}: choose one of {', '.join(BACKENDS)}.")


def slic(
    images: Tensor,
    num_segments: int = 100,
    compactness: float = 10.0,
    backend: str = "native",
    *,
    trusted: bool = False,
) -> Tensor:
    """Cut images into compact regions of even colour.

    The result is deterministic, and the same on the CPU and on CUDA.

    Args:
        images: ``(B, 3, H, W)`` RGB or ``(B, 1, H, W)`` grey, as floats in [0, 1] or uint8. Floats well outside that
            range are refused, and NaN counts as 0.
        num_segments: R, the most regions in an image.
        compactness: The difference in Lab colour that weighs as much as the distance between neighbouring regions,
            as in scikit-image. Higher values give squarer regions.
        backend: ``"native"``, or ``"fast-slic"`` for that package, which always runs on the CPU.
        trusted: Skip the check of the floats' range, for which a GPU has to be waited for.

    Returns:
        ``(B, H, W)`` int64 labels in [0, R). Each label is one 4-connected piece, and some may be unused.

    Example:
        >>> image = torch.tensor([0.0, 0.0, 1.0, 1.0, 1.0, 1.0]).expand(1, 3, 2, 6)
        >>> slic(image, num_segments=2)
        tensor([[[0, 0, 1, 1, 1, 1],
                 [0, 0, 1, 1, 1, 1]]])
    """
    check_settings(num_segments, compactness, backend)
    if not (trusted or torch.compiler.is_compiling()):
        check_range(images)
    return BACKENDS[backend](as_rgb(images.detach()).float(), num_segments, float(compactness))
