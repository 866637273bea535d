"""What the drop-in pools that use a codebook share."""

from torch import Tensor, nn

from ssnet_torch.functional.codebooks.codes import whole_images
from ssnet_torch.functional.core.checks import check_maps
from ssnet_torch.functional.core.local_features import cell_rows
from ssnet_torch.functional.core.normalize import l2_normalize, power_normalize, standardize
from ssnet_torch.functional.core.precision import widen, widest_in_training
from ssnet_torch.nn.codebooks.encoder import Encoder
from ssnet_torch.nn.features.pca import PCA


class CodebookPool(nn.Module):
    """Standardise a map, reduce its cells, average their codes, and power- and L2-normalise the result."""

    def __init__(self, in_channels: int, encoder: Encoder, alpha: float, trainable: bool) -> None:
        super().__init__()
        self.in_channels, self.out_features, self.alpha = in_channels, encoder.out_features, alpha
        self.reduce = PCA(in_channels, encoder.in_features, trainable=trainable, random_start=True)
        self.encoder = encoder

    def forward(self, maps: Tensor, mask: Tensor | None = None) -> Tensor:
        """Unit-length ``(B, F)`` from ``(B, C, H, W)`` maps and an optional ``(B, H, W)`` mask."""
        check_maps(self, maps, self.in_channels)
        x, mask = cell_rows(widen(maps), mask)
        # The signed root is so steep near zero that float32's rounding of the codes would change gradients by a tenth.
        codes = self._mean_code(standardize(widest_in_training(x, self.parameters()), mask), mask)
        return l2_normalize(power_normalize(codes.to(x.dtype), self.alpha))

    def _mean_code(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = self.reduce(x, mask)
        return self.encoder.pool_partitions(x, whole_images(x, mask))[:, 0]
