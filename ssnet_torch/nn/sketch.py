"""A seeded random reduction for descriptors too wide for a dense projection."""

import torch
from torch import Tensor, nn

from ssnet_torch.functional.sketch import count_sketch


class Sketch(nn.Module):
    """Narrow ``(B, C)`` vectors to ``(B, F)``, keeping the dot product of unit vectors to about ``1 / sqrt(F)``.

    Args:
        in_features: C.
        out_features: F, at most C.
        seed: Decides the buckets and signs. They travel in the state dict, so a checkpoint does not depend on
            torch's random numbers.

    Example:
        >>> Sketch(500_500, 100_000)(torch.ones(2, 500_500)).shape
        torch.Size([2, 100000])
    """

    order: Tensor
    signs: Tensor

    def __init__(self, in_features: int, out_features: int, seed: int = 0) -> None:
        super().__init__()
        if not 0 < out_features <= in_features:
            raise ValueError(f"out_features must be between 1 and the full width, {in_features}; got {out_features}.")
        self.in_features, self.out_features = in_features, out_features
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(in_features, generator=generator, device="cpu")
        signs = 2 * torch.randint(2, (in_features,), generator=generator, dtype=torch.int8, device="cpu") - 1
        self.register_buffer("order", order.to(torch.get_default_device()))
        self.register_buffer("signs", signs.to(torch.get_default_device()))

    def forward(self, x: Tensor) -> Tensor:
        return count_sketch(x, self.order, self.signs, self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"
