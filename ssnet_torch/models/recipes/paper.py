"""SSNet's Algorithm 1 with the paper's own settings, and the baselines of its tables."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from ssnet_torch.models.heads.layers import LinearHead
from ssnet_torch.models.model import Method
from ssnet_torch.models.recipes.encoders import create_encoder
from ssnet_torch.models.recipes.shared import backbone_at
from ssnet_torch.nn.backbones.extractor import CNNFeatures
from ssnet_torch.nn.codebooks.encoder import Encoder, ResidualEncoder
from ssnet_torch.nn.codebooks.pooled_codes import PooledCodes
from ssnet_torch.nn.codebooks.reduced_codes import ReducedCodes
from ssnet_torch.nn.containers import OnValues
from ssnet_torch.nn.features.dense_sift import DenseSIFT
from ssnet_torch.nn.features.pca import PCA
from ssnet_torch.nn.regions.ssnet import WeightedSecondOrder
from ssnet_torch.nn.regions.superpixels import SalientFeatures, Superpixels

_MODES = {"wsomp": "max", "wsoap": "log", "plain": None}


def ssnet_sift_paper(
    *,
    step: int = 4,
    bin_sizes: Sequence[int] = (6,),
    max_side: int = 320,
    reduce_to: int = 64,
    encoder: str = "fisher",
    num_codewords: int | None = None,
    code_width: int = 1000,
    num_segments: int = 100,
    saliency_ratio: float = 0.8,
    gmp: bool = True,
    lambda1: float = 100.0,
    lambda2: float = 10.0,
    pooling: str = "wsomp",
    out_features: int | None = 100_000,
    head: str = "svm",
) -> Method:
    """Algorithm 1 on dense SIFT. Table 1's rows have ``saliency_ratio=1``, and its baselines ``pooling="plain"``."""
    sift = DenseSIFT(step, bin_sizes, root=False, max_side=max_side)
    reduce = OnValues(PCA(sift.out_features, reduce_to))
    coder = create_encoder(encoder, reduce_to, num_codewords)
    resolved = {"num_codewords": _codewords(coder)}
    if _mode(pooling) is None:
        return Method(
            {"features": sift, "reduce": reduce, "pool": _plain(coder)}, partial(LinearHead, solver=head), resolved
        )
    features = SalientFeatures(sift, Superpixels(num_segments, saliency=saliency_ratio < 1), saliency_ratio)
    encode = _narrow_codes(coder, code_width)
    pool = _second_order(encode, num_segments, gmp, lambda1, lambda2, pooling, out_features)
    stages = {"features": features, "reduce": reduce, "encode": encode, "pool": pool}
    return Method(stages, partial(LinearHead, solver=head), resolved)


def ssnet_paper(
    network: nn.Module,
    *,
    layers: Sequence[int] | None = None,
    crop_size: int = 112,
    reduce_to: int = 32,
    encoder: str = "fisher",
    num_codewords: int | None = None,
    code_width: int = 1000,
    num_segments: int = 25,
    saliency_ratio: float = 0.8,
    gmp: bool = True,
    lambda1: float = 100.0,
    lambda2: float = 100.0,
    pooling: str = "wsomp",
    out_features: int | None = 100_000,
    head: str = "svm",
) -> Method:
    """Algorithm 1 on 3 x 3 blocks of CNN cells, from a crop of each superpixel. ``pooling="plain"`` is CL-FV."""
    # In VGG, the stage before the last ends at the last convolution.
    backbone, plain = backbone_at(network, layers, preferred=(-2,)), _mode(pooling) is None
    side = backbone.usual_size if plain or backbone.fixed_size else crop_size
    cells = CNNFeatures(backbone, [side], reduce_to=reduce_to, window=3)
    coder = create_encoder(encoder, cells.out_features, num_codewords)
    resolved = {"num_codewords": _codewords(coder), "layers": backbone.layers}
    if plain:
        return Method({"features": cells, "pool": _plain(coder)}, partial(LinearHead, solver=head), resolved)
    features = SalientFeatures(cells, Superpixels(num_segments, saliency=saliency_ratio < 1), saliency_ratio, side)
    encode = _narrow_codes(coder, code_width)
    pool = _second_order(encode, num_segments, gmp, lambda1, lambda2, pooling, out_features)
    return Method({"features": features, "encode": encode, "pool": pool}, partial(LinearHead, solver=head), resolved)


ssnet_paper.default_backbone = "vgg16.tv_in1k"  # type: ignore[attr-defined]


def _codewords(coder: Encoder) -> int:
    return getattr(coder, "num_codewords", coder.out_features)


def _mode(pooling: str) -> str | None:
    if pooling not in _MODES:
        raise ValueError(f"Unknown pooling {pooling!r}: choose one of {', '.join(_MODES)}.")
    return _MODES[pooling]


def _plain(coder: Encoder) -> PooledCodes:
    """Each encoder pooled as in the work that introduced it."""
    if isinstance(coder, ResidualEncoder):
        return PooledCodes(coder, alpha=0.5)
    return PooledCodes(coder, reduce="max", norm="whole", spatial_levels=3)


def _narrow_codes(coder: Encoder, width: int) -> OnValues:
    """Step 4.2. Only Fisher and VLAD codes are wide enough to need reducing."""
    wide = isinstance(coder, ResidualEncoder) and coder.out_features > width
    return OnValues(ReducedCodes(coder, width) if wide else coder)  # type: ignore[arg-type]


def _second_order(
    encode: nn.Module, regions: int, gmp: bool, lambda1: float, lambda2: float, pooling: str, out_features: int | None
) -> WeightedSecondOrder:
    """Steps 4.3-7, with none of the additions that ``ssnet`` makes, and the last reduction."""
    width: int = encode.out_features  # type: ignore[assignment]
    return WeightedSecondOrder(
        width,
        regions,
        unit=False,
        singles=0,
        saliency_floor=1,
        coordinates=0,
        gmp=gmp,
        lambda1=lambda1,
        lambda2=lambda2,
        mode=_mode(pooling),
        frobenius=False,
        out_features=out_features and min(out_features, width * (width + 1) // 2),
    )
