"""Recipes that pool a backbone's maps."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from ssnet_torch.models.heads.layers import KernelHead, LinearHead
from ssnet_torch.models.model import Method
from ssnet_torch.models.pools import create_pool
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.backbones.extractor import CNNFeatures, FeatureMaps, LayerFeatures
from ssnet_torch.nn.backbones.readers import TooFewLayers
from ssnet_torch.nn.containers import Branches, Chain, OnValues, Pick
from ssnet_torch.nn.features.pca import PCA
from ssnet_torch.nn.pyramids.match_kernels import IntersectionKernel
from ssnet_torch.nn.pyramids.pyramid import ScalePyramids
from ssnet_torch.nn.regions.ssnet import WeightedSecondOrder
from ssnet_torch.nn.regions.superpixels import SalientFeatures, Superpixels
from ssnet_torch.nn.second_order.averages import Averages, WholeImage
from ssnet_torch.nn.second_order.descriptors import Sketch

_CROP_SIZE = 96
_SCALES = (224, 448)
# Cells finer than this many pixels of the largest scale cost more and add nothing.
_CELL = 16
# The last layer is much like the whole image's averages, so the two share one layer's weight.
_LAST_LAYER = 0.6


def ssnet(
    network: nn.Module,
    *,
    scales: Sequence[int] | None = None,
    layers: Sequence[int] | None = None,
    standardize: bool = True,
    reduce_to: int = 128,
    superpixels: bool = True,
    num_segments: int = 64,
    slic_backend: str = "native",
    crops: bool = False,
    saliency: bool = True,
    saliency_floor: float = 0.5,
    saliency_ratio: float = 1.0,
    gmp: bool = True,
    lambda1: float = 1.0,
    lambda2: float = 0.1,
    singles: float = 0.5,
    coordinates: float = 0.3,
    second_order: bool = True,
    mode: str = "sqrt",
    iterations: int | None = 4,
    alpha: float = 0.75,
    whole_image: float = 0.6,
    out_features: int | None = None,
    head: str = "ridge",
) -> Method:
    """SSNet on each of the backbone's last three stages, with the settings that measure best."""
    maps = _ssnet_maps(network, scales or ([_CROP_SIZE] if crops else None), layers)
    regions = Superpixels(num_segments, slic=superpixels, saliency=saliency, backend=slic_backend)
    weighting = {"gmp": gmp, "lambda1": lambda1, "lambda2": lambda2, "saliency_floor": saliency_floor}
    pooling = {"second_order": second_order, "mode": mode, "iterations": iterations, "alpha": alpha}
    settings: dict[str, Any] = weighting | pooling | {"singles": singles, "coordinates": coordinates}
    channels, scale_count = maps.backbone.channels, len(maps.scales)

    def branch(layer: int) -> Chain:
        reduce = PCA(channels[layer], min(channels[layer], reduce_to), standardize=standardize)
        return Chain(Pick(layer), OnValues(reduce), WeightedSecondOrder(reduce.out_features, num_segments, **settings))

    branches: list[nn.Module] = [branch(layer) for layer in range(len(channels))]
    weights = [1.0] * (len(channels) - 1) + [_LAST_LAYER]
    if whole_image:
        whole = partial(WholeImage, reduce_to=reduce_to) if second_order else Averages
        branches.append(whole(channels, scale_count, standardize=standardize))
        weights.append(whole_image)
    pool = Branches(branches, weights)
    features = SalientFeatures(maps, regions, saliency_ratio, int(max(maps.scales)) if crops else None)
    stages = {"features": features, "pool": pool}
    return Method(stages | sketch_stage(pool.out_features, out_features), partial(LinearHead, solver=head))


def gap(
    network: nn.Module,
    *,
    scales: Sequence[int] | None = None,
    standardize: bool = False,
    alpha: float = 0.5,
    head: str = "ridge",
) -> Method:
    """The usual baseline: average pooling of the last map, at the backbone's usual size."""
    return _average(LayerFeatures(Backbone(network), scales), standardize, alpha, head)


def gap_matched(
    network: nn.Module,
    *,
    scales: Sequence[int] | None = None,
    layers: Sequence[int] | None = None,
    standardize: bool = True,
    alpha: float = 0.5,
    head: str = "ridge",
) -> Method:
    """The fair baseline: average pooling of each of the maps that ``ssnet`` sees, concatenated."""
    return _average(_ssnet_maps(network, scales, layers), standardize, alpha, head)


def dspmk(
    network: nn.Module,
    *,
    scales: Sequence[float] = (1.0,),
    layers: Sequence[int] = (-1,),
    max_side: int = 640,
    levels: int = 3,
    head: str = "svm",
) -> Method:
    """The deep spatial pyramid match kernel, on images at their own size; several ``scales`` average their kernels."""
    features = CNNFeatures(network, scales, layers, max_side=max_side)
    pool = ScalePyramids(features.out_features, len(features.scales), levels)
    make_head = partial(KernelHead, IntersectionKernel()) if head == "svm" else partial(LinearHead, solver=head)
    return Method({"features": features, "pool": pool}, make_head)


def drop_in(
    network: nn.Module,
    *,
    pool: str = "second_order",
    pool_settings: dict[str, Any] | None = None,
    size: int | None = None,
    head: str = "ridge",
) -> Method:
    """The backbone's last map under one of the drop-in pools: ``replace_head`` as a recipe."""
    maps = FeatureMaps(Backbone(network), size)
    layer = create_pool(pool, maps.backbone.channels[0], **(pool_settings or {}))
    return Method({"features": maps, "pool": layer}, partial(LinearHead, solver=head))


def sketch_stage(width: int, out_features: int | None) -> dict[str, nn.Module]:
    """The stage, if any, that sketches a descriptor down to ``out_features``."""
    return {} if out_features is None or out_features >= width else {"sketch": Sketch(width, out_features)}


def backbone_at(
    network: nn.Module, layers: Sequence[int] | None, preferred: Sequence[int], grid: int | None = None
) -> Backbone:
    """The network at ``layers``; by default at those of the preferred ones that it has, or else at its last."""
    try:
        return Backbone(network, layers or preferred or (-1,), grid)
    except TooFewLayers:
        if layers or not preferred:
            raise
        return backbone_at(network, None, preferred[1:], grid)


def _ssnet_maps(network: nn.Module, scales: Sequence[int] | None, layers: Sequence[int] | None) -> LayerFeatures:
    """By default the last three stages at 224 and 448 pixels, or as much of that as the backbone offers."""
    backbone = backbone_at(network, layers, (-3, -2, -1), grid=max(*_SCALES, *scales or ()) // _CELL)
    return LayerFeatures(backbone, scales or (None if backbone.fixed_size else _SCALES))


def _average(maps: LayerFeatures, standardize: bool, alpha: float, head: str) -> Method:
    pool = Averages(maps.backbone.channels, len(maps.scales), alpha, standardize)
    return Method({"features": maps, "pool": pool}, partial(LinearHead, solver=head))
