"""Layers that finish a descriptor: power normalisation and sketching."""

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.normalize import l2_normalize, power_normalize
from ssnet_torch.functional.core.sketch import count_sketch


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


class Sketch(nn.Module):
    """Narrow ``(B, C)`` vectors to ``(B, F)``, keeping the dot product of unit vectors to about ``1 / sqrt(F)``.

    Args:
        in_features: C.
        out_features: F, at most C.
        seed: Decides the buckets and signs. They travel in the state dict, so a checkpoint does not depend on
            torch's random numbers.
        normalize: Whether to scale the result to unit length.

    Example:
        >>> Sketch(500_500, 100_000)(torch.ones(2, 500_500)).shape
        torch.Size([2, 100000])
    """

    order: Tensor
    signs: Tensor

    def __init__(self, in_features: int, out_features: int, seed: int = 0, *, normalize: bool = False) -> None:
        super().__init__()
        if not 0 < out_features <= in_features:
            raise ValueError(f"out_features must be between 1 and the full width, {in_features}; got {out_features}.")
        self.in_features, self.out_features, self.normalize = in_features, out_features, normalize
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(in_features, generator=generator, device="cpu")
        signs = 2 * torch.randint(2, (in_features,), generator=generator, dtype=torch.int8, device="cpu") - 1
        self.register_buffer("order", order.to(torch.get_default_device()))
        self.register_buffer("signs", signs.to(torch.get_default_device()))

    def forward(self, x: Tensor) -> Tensor:
        sketch = count_sketch(x, self.order, self.signs, self.out_features)
        return l2_normalize(sketch) if self.normalize else sketch

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"
