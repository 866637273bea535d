"""Find each row's nearest codewords without holding all the distances."""

from torch import Tensor


def nearest_form(codebook: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Nearer codewords score higher in ``(x - center) @ weight.T + bias``. Centring keeps a large offset harmless."""
    center = codebook.detach().mean(0)
    weight = codebook - center
    return center, weight, -0.5 * weight.square().sum(1)
