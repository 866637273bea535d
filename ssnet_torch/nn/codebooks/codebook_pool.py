"""What the drop-in pools that use a codebook share."""

from torch import Tensor, nn

from ssnet_torch.functional.core.normalize import l2_normalize, power_normalize, standardize
from ssnet_torch.functional.core.precision import widest_in_training
from ssnet_torch.nn.codebooks.encoder import Encoder
from ssnet_torch.nn.features.pca import PCA
from ssnet_torch.nn.pool_input import as_rows, relative_weights


class CodebookPool(nn.Module):
    """Standardise a map, reduce its cells, average their codes, and power- and L2-normalise the result."""

    def __init__(self, in_channels: int, encoder: Encoder, alpha: float, trainable: bool) -> None:
        super().__init__()
        self.in_channels, self.out_features, self.alpha = in_channels, encoder.out_features, alpha
        self.reduce = PCA(in_channels, encoder.in_features, trainable=trainable, random_start=True)
        self.encoder = encoder

    def forward(self, maps: Tensor, mask: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """Unit-length ``(B, F)``, from the same inputs as :class:`SecondOrderPool` takes."""
        rows, mask, weights = as_rows(self, maps, self.in_channels, mask, weights)
        # The signed root is so steep near zero that float32's rounding of the codes would change gradients by a tenth.
        x = widest_in_training(rows, [*self.parameters(), *([] if weights is None else [weights])])
        weights = None if weights is None else relative_weights(x, mask, weights.to(x.dtype))
        codes = self._mean_code(standardize(x, mask, weights), mask, weights)
        return l2_normalize(power_normalize(codes.to(rows.dtype), self.alpha))

    def _mean_code(self, x: Tensor, mask: Tensor | None, weights: Tensor | None) -> Tensor:
        raise NotImplementedError
