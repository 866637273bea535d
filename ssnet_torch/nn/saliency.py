"""Superpixel saliency as a layer."""

from torch import Tensor, nn

from ssnet_torch.functional.saliency import saliency


class GestaltSaliency(nn.Module):
    """Map images and their ``(B, H, W)`` labels to ``(B, R)`` scores. See :func:`~ssnet_torch.functional.saliency`.

    Example:
        >>> import torch
        >>> from ssnet_torch.nn.slic import SLIC
        >>> images = torch.rand(2, 3, 32, 48)
        >>> GestaltSaliency(16)(images, SLIC(16)(images)).shape
        torch.Size([2, 16])
    """

    def __init__(self, num_segments: int = 100, *, rounds: int = 2) -> None:
        super().__init__()
        self.num_segments, self.rounds = num_segments, rounds

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return saliency(images, labels, self.num_segments, rounds=self.rounds)

    def extra_repr(self) -> str:
        return f"num_segments={self.num_segments}, rounds={self.rounds}"
