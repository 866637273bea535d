"""Bags of colour and texture words. They need no download."""

from functools import partial

from ssnet_torch.models.heads.layers import LinearHead
from ssnet_torch.models.model import Method
from ssnet_torch.nn.features.cells import CellFeatures, CellWords


def roi_bow(
    *,
    grid_size: int = 8,
    max_side: int = 192,
    keypoints: int = 96,
    center_bias: float = 20.0,
    roi_weight: float = 0.25,
    num_codewords: int = 512,
    alpha: float = 0.25,
    head: str = "ridge",
) -> Method:
    """RoI-BoW: the words of cells on the most important key points, beside those of a grid over the rest."""
    cells = CellFeatures(grid_size, keypoints, center_bias, max_side)
    words = CellWords(num_codewords, alpha, roi_weight)
    return Method({"features": cells, "pool": words}, partial(LinearHead, solver=head))


def bow(
    *, grid_size: int = 8, max_side: int = 192, num_codewords: int = 512, alpha: float = 0.25, head: str = "ridge"
) -> Method:
    """RoI-BoW's baseline: the words of a plain grid."""
    cells = CellFeatures(grid_size, max_side=max_side)
    return Method({"features": cells, "pool": CellWords(num_codewords, alpha)}, partial(LinearHead, solver=head))
