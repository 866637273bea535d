"""SSNet and the other recipes that pool a backbone's maps."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from ssnet_torch.models.heads.layers import KernelHead, LinearHead
from ssnet_torch.models.model import Method
from ssnet_torch.models.recipes.pools import pool_on
from ssnet_torch.models.recipes.salient_parts import cell_moments, first_order, reducers
from ssnet_torch.models.recipes.shared import SIDE, backbone_at, finest_grid, sketched, usual_layers
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.backbones.extractor import CNNFeatures, FeatureMaps, LayerFeatures
from ssnet_torch.nn.backbones.stride import with_last_stride
from ssnet_torch.nn.containers import Chain
from ssnet_torch.nn.features.stages import UnitLength
from ssnet_torch.nn.parts import Branches, EachLayer
from ssnet_torch.nn.pyramids.match_kernels import IntersectionKernel
from ssnet_torch.nn.pyramids.pyramid import ScalePyramids
from ssnet_torch.nn.regions.stages import AppendPosition, PoolRegions, SaliencyFloor, WeightedMean, WeightedMoments
from ssnet_torch.nn.regions.superpixels import SalientFeatures, Superpixels
from ssnet_torch.nn.second_order.averages import Averages, WholeImage

_CROP_SIZE = 96


def ssnet(
    network: nn.Module,
    *,
    scales: Sequence[int] | None = None,
    layers: Sequence[int] | None = None,
    max_grid: int | None = None,
    standardize: bool = True,
    reduce_to: int = 128,
    superpixels: bool = True,
    num_segments: int = 64,
    slic_backend: str = "native",
    crops: bool = False,
    gestalt: bool = False,
    saliency: bool = True,
    saliency_floor: float = 0.0,
    saliency_ratio: float = 1.0,
    gmp: bool = True,
    lambda1: float = 1.0,
    lambda2: float = 0.1,
    singles: float = 0.0,
    coordinates: float = 0.3,
    second_order: bool = True,
    mode: str = "sqrt",
    iterations: int | None = 3,
    alpha: float = 1.0,
    cells: bool = True,
    whole_image: float = 0.0,
    part_weights: dict[str, Any] | None = None,
    out_features: int | None = None,
    normalize: bool = True,
    last_stride: int | None = None,
    head: str = "ridge",
) -> Method:
    """SSNet's Algorithm 1 on each of several layers, beside the parts of ``salient``."""
    gestalt, cells = gestalt or crops, cells and not crops
    pooling: dict[str, Any] = {"mode": mode, "iterations": iterations, "alpha": alpha}

    def over_regions(width: int) -> Chain:
        return Chain(
            UnitLength(),
            SaliencyFloor(saliency_floor if saliency else 1),  # Steps 2, 3
            PoolRegions(num_segments, singles=singles, gmp=gmp, lambda1=lambda1, lambda2=lambda2),  # Steps 4.3, 4.4
            UnitLength(),
            placed := AppendPosition(width, coordinates),
            WeightedMoments(placed.out_features, **pooling)
            if second_order
            else WeightedMean(placed.out_features),  # 5-7
        )

    network = with_last_stride(network, last_stride)
    maps = _ssnet_maps(network, scales or ([_CROP_SIZE] if crops else None), layers, max_grid, saliency=not gestalt)
    scored = saliency and (gestalt or saliency_ratio < 1)
    regions = Superpixels(num_segments, slic=superpixels, saliency=scored, backend=slic_backend)  # Step 1
    features = SalientFeatures(maps, regions, saliency_ratio, maps.needed_side if crops else None)  # Step 4.1
    reduce = reducers(maps.backbone, reduce_to, standardize=standardize)  # Step 4.2
    pools = {"regions": over_regions} | (cell_moments(saliency, **pooling) if cells and second_order else {})

    parts: dict[str, nn.Module] = {"layers": EachLayer(reduce, pools)}
    if cells and not gestalt:
        parts = {"first_order": first_order(maps.backbone)} | parts
    if whole_image:
        whole = partial(WholeImage, reduce_to=reduce_to) if second_order else Averages
        parts["whole_image"] = whole(maps.backbone.channels, len(maps.scales), standardize=standardize)
    pool = Branches(parts, [whole_image if name == "whole_image" else 1 for name in parts]).with_prior(part_weights)
    stages = {"features": features} | sketched(pool, out_features, normalize)
    return Method(stages, partial(LinearHead, solver=head), _resolved(maps))


def gap(
    network: nn.Module,
    *,
    scales: Sequence[int] | None = None,
    standardize: bool = False,
    alpha: float = 0.5,
    last_stride: int | None = None,
    head: str = "ridge",
) -> Method:
    """The usual baseline: average pooling of the last map, at the backbone's usual size."""
    maps = LayerFeatures(Backbone(with_last_stride(network, last_stride)), scales)
    pool = Averages(maps.backbone.channels, len(maps.scales), alpha, standardize)
    return Method({"features": maps, "pool": pool}, partial(LinearHead, solver=head), {"scales": maps.scales})


def gap_matched(
    network: nn.Module,
    *,
    scales: Sequence[int] | None = None,
    layers: Sequence[int] | None = None,
    max_grid: int | None = None,
    standardize: bool = True,
    alpha: float = 0.5,
    head: str = "ridge",
) -> Method:
    """The fair baseline: average pooling of each of the maps that ``ssnet`` sees, concatenated."""
    maps = _ssnet_maps(network, scales, layers, max_grid, saliency=False)
    pool = Averages(maps.backbone.channels, len(maps.scales), alpha, standardize)
    return Method({"features": maps, "pool": pool}, partial(LinearHead, solver=head), _resolved(maps))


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
    superpixels: bool = True,
    last_stride: int | None = None,
    head: str = "ridge",
) -> Method:
    """The model of ``replace_head`` as a recipe, which resizes and normalises for itself."""
    made = pool_on(with_last_stride(network, last_stride), pool, pool_settings or {}, superpixels)
    maps = FeatureMaps(made.backbone, size, made.packing)
    resolved = {"size": maps.size, "pool_settings": made.settings}
    return Method({"features": maps, "pool": made.pool}, partial(LinearHead, solver=head), resolved)


def _ssnet_maps(
    network: nn.Module, scales: Sequence[int] | None, layers: Sequence[int] | None, grid: int | None, saliency: bool
) -> LayerFeatures:
    """By default at 224 and 448 pixels, if the backbone takes those."""
    backbone = backbone_at(network, layers, usual_layers(network), grid or finest_grid(scales), attention=saliency)
    return LayerFeatures(backbone, scales or (None if backbone.fixed_size else (SIDE, 2 * SIDE)), saliency=saliency)


def _resolved(maps: LayerFeatures) -> dict[str, Any]:
    return {"scales": maps.scales, "layers": maps.backbone.layers, "max_grid": maps.backbone.grid}
