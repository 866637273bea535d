"""Recipes on dense SIFT, which need no download."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from ssnet_torch.models.heads.layers import KernelHead, LinearHead
from ssnet_torch.models.model import Method
from ssnet_torch.models.recipes.encoders import create_encoder
from ssnet_torch.models.recipes.shared import sketched
from ssnet_torch.nn.codebooks.assignment import SoftAssignment
from ssnet_torch.nn.codebooks.fisher import FisherVector
from ssnet_torch.nn.codebooks.pooled_codes import PooledCodes
from ssnet_torch.nn.containers import Chain, OnValues
from ssnet_torch.nn.features.dense_sift import DenseSIFT
from ssnet_torch.nn.features.pca import PCA
from ssnet_torch.nn.features.stages import Channels, CoordinateCoding, FoldAcross, PatchColor, Thinning
from ssnet_torch.nn.parts import Branches
from ssnet_torch.nn.pyramids.match_kernels import Chi2Kernel
from ssnet_torch.nn.regions.ssnet import WeightedSecondOrder
from ssnet_torch.nn.regions.superpixels import SalientFeatures, Superpixels

_NEIGHBORS = 5
# Beside the Fisher vectors' 1. Most of the moments' length is the same in every image, so they need more.
_PAIRS_WEIGHT, _MOMENTS_WEIGHT = 0.7, 2.2
_NORMS = {"chi2": "histogram", "linear": "whole"}


def fisher_sift(
    *,
    step: int = 6,
    bin_sizes: Sequence[int] = (3, 6, 9),
    max_side: int = 320,
    mirror: bool = True,
    contrast: float = 0.1,
    reduce_to: int = 64,
    color: bool = True,
    coordinates: float = 0.1,
    num_codewords: int = 128,
    bands: int = 3,
    head: str = "ridge",
) -> Method:
    """The baseline: the improved Fisher vector of the features that ``ssnet_sift`` sees."""
    features = DenseSIFT(step, bin_sizes, mirror=mirror, contrast=contrast, max_side=max_side)
    reduce = _reduce(features, reduce_to, color)
    pool = _fisher(reduce.out_features, mirror, coordinates, num_codewords, bands=bands)
    return Method({"features": features, "reduce": reduce, "pool": pool}, partial(LinearHead, solver=head))


def ssnet_sift(
    *,
    step: int = 6,
    bin_sizes: Sequence[int] = (3, 6, 9),
    max_side: int = 320,
    mirror: bool = True,
    contrast: float = 0.1,
    reduce_to: int = 64,
    color: bool = True,
    coordinates: float = 0.1,
    num_codewords: int = 128,
    bands: int = 3,
    first_order: bool = True,
    superpixels: bool = True,
    num_segments: int = 100,
    slic_backend: str = "native",
    saliency: bool = True,
    salient_weight: float = 0.7,
    num_words: int = 256,
    word_stride: int = 3,
    gmp: bool = True,
    lambda1: float = 1.0,
    lambda2: float = 0.1,
    second_order: bool = True,
    mode: str = "max",
    alpha: float = 0.25,
    out_features: int | None = None,
    normalize: bool = True,
    head: str = "ridge",
) -> Method:
    """SSNet on dense SIFT: which words share a superpixel, beside the features' second moments and Fisher vectors."""
    sift = DenseSIFT(step, bin_sizes, mirror=mirror, contrast=contrast, max_side=max_side)
    regions = Superpixels(num_segments, slic=superpixels, saliency=saliency, backend=slic_backend)
    reduce = _reduce(sift, reduce_to, color)
    width, salient = reduce.out_features, salient_weight if saliency else 0
    fisher = _fisher(width, mirror, coordinates, num_codewords, bands=bands, salient=salient)
    words = OnValues(SoftAssignment(width, num_words, neighbors=min(_NEIGHBORS, num_words)))
    settings: dict[str, Any] = {"gmp": gmp, "lambda1": lambda1, "lambda2": lambda2, "second_order": second_order}
    pairs = WeightedSecondOrder(num_words, num_segments, singles=0, mode=mode, alpha=alpha, **settings)
    moments = WeightedSecondOrder(
        width, num_segments, unit=False, singles=1, saliency_floor=0.25, gmp=False, mode="log", eps=0.01
    )
    parts = [
        *[(fisher, 1.0)] * first_order,
        (Chain(Thinning(word_stride), words, pairs), _PAIRS_WEIGHT),
        *[(Chain(*[FoldAcross()] * mirror, moments), _MOMENTS_WEIGHT)] * second_order,
    ]
    pool = Branches(*zip(*parts, strict=True))
    stages = {"features": SalientFeatures(sift, regions), "reduce": reduce}
    return Method(stages | sketched(pool, out_features, normalize), partial(LinearHead, solver=head))


def scc(
    *,
    step: int = 8,
    bin_sizes: Sequence[int] = (3, 5, 8, 12),
    max_side: int = 320,
    opponent: bool = True,
    rotation_invariant: bool = False,
    reduce_to: int = 64,
    coordinates: float = 0.1,
    angle_coordinate: bool = False,
    encoder: str = "soft",
    num_codewords: int = 1000,
    spatial_levels: int | Sequence[int] = 1,
    angle_levels: int | Sequence[int] = 1,
    color_levels: int | Sequence[int] = 3,
    pooling: str = "mean",
    kernel: str = "chi2",
    gamma: float = 0.25,
) -> Method:
    """Spatial Coordinate Coding. The spatial pyramid that it replaces is ``coordinates=0, spatial_levels=3``."""
    if kernel not in _NORMS:
        raise ValueError(f"Unknown kernel {kernel!r}: choose 'chi2' or 'linear'.")
    features = DenseSIFT(step, bin_sizes, opponent=opponent, rotation_invariant=rotation_invariant, max_side=max_side)
    nearest = {"neighbors": min(_NEIGHBORS, num_codewords)} if encoder == "soft" else {}
    cells: dict[str, Any] = {"spatial_levels": spatial_levels, "angle_levels": angle_levels, "reduce": pooling}

    def branch(planes: Channels, color_levels: int | Sequence[int]) -> Chain:
        reduce = Chain(planes, OnValues(PCA(planes.out_features, reduce_to)))
        if coordinates:
            reduce.append(CoordinateCoding(reduce_to, coordinates, angle=angle_coordinate))
        coder = create_encoder(encoder, reduce.out_features, num_codewords, **nearest)
        return Chain(*reduce, PooledCodes(coder, norm=_NORMS[kernel], color_levels=color_levels, **cells))

    # The colour planes get words of their own, which gain nothing from being sorted by colour again.
    pool = Branches([branch(Channels(0, 128), color_levels), *([branch(Channels(128, 384), 1)] if opponent else [])])
    head = partial(KernelHead, Chi2Kernel(gamma)) if kernel == "chi2" else partial(LinearHead, solver="svm")
    return Method({"features": features, "pool": pool}, head)


def _reduce(sift: DenseSIFT, width: int, color: bool) -> Chain:
    return Chain(OnValues(PCA(sift.out_features, width)), *[PatchColor(width)] * color)


def _fisher(width: int, mirror: bool, coordinates: float, num_codewords: int, **cells: Any) -> Chain:
    place: list[nn.Module] = [CoordinateCoding(width, coordinates)] if coordinates else []
    encoder = FisherVector(width + 2 * len(place), num_codewords)
    return Chain(*[FoldAcross()] * mirror, *place, PooledCodes(encoder, alpha=0.5, intra=0.5, **cells))
