"""Normalisation as a layer."""

from torch import Tensor, nn

from ssnet_torch.functional.normalize import power_normalize


class PowerNorm(nn.Module):
    """Damp the large entries of a tensor of any shape. See :func:`~ssnet_torch.functional.power_normalize`.

    Example:
        >>> import torch
        >>> PowerNorm()(torch.tensor([-4.0, 9.0]))
        tensor([-2.,  3.])
    """

    def __init__(self, alpha: float = 0.5) -> None:
        super().__init__()
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return power_normalize(x, self.alpha)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}"
