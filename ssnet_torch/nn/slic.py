"""Superpixels as a layer."""

from torch import Tensor, nn

from ssnet_torch.functional.slic import check_settings, slic


class SLIC(nn.Module):
    """Map ``(B, 3, H, W)`` images to ``(B, H, W)`` labels. See :func:`~ssnet_torch.functional.slic`.

    Example:
        >>> import torch
        >>> SLIC(num_segments=16)(torch.rand(2, 3, 32, 48)).shape
        torch.Size([2, 32, 48])
    """

    def __init__(self, num_segments: int = 100, compactness: float = 10.0, backend: str = "native") -> None:
        super().__init__()
        check_settings(num_segments, compactness, backend)
        self.num_segments, self.compactness, self.backend = num_segments, compactness, backend

    def forward(self, images: Tensor) -> Tensor:
        return slic(images, self.num_segments, self.compactness, self.backend)

    def extra_repr(self) -> str:
        return f"num_segments={self.num_segments}, compactness={self.compactness}, backend={self.backend!r}"
