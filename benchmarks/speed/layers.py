"""Every public layer, forward and backward where it has a gradient, on a small, awkward input and on a large one."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import plain
from benchmarks.synthetic import photos
from benchmarks.timing import Case, Lazy
from ssnet_torch import fit, nn
from ssnet_torch.functional.core.local_features import flatten_maps
from ssnet_torch.functional.regions.pooling import pool_regions, quantize


def _decaying(*shape: int, axis: int) -> Tensor:
    """Noise whose channels' deviations fall as a power law, as those of real features do."""
    noise = torch.randn(shape).movedim(axis, -1) * torch.arange(1, shape[axis] + 1) ** -0.5
    return noise.movedim(-1, axis).contiguous()


def _covariances(count: int, width: int, _: int) -> Tensor:
    x = _decaying(count, 4 * width, width, axis=2)
    return x.mT @ x / len(x[0])


# How each kind of input is drawn, and its two shapes. On a GPU the second has four times the batch.
INPUTS = {
    "maps": (partial(_decaying, axis=1), (3, 301, 5, 7), (32, 512, 14, 14)),
    "rows": (partial(_decaying, axis=2), (3, 333, 61), (8, 4000, 64)),
    "vectors": (lambda *shape: F.normalize(torch.rand(shape), p=1), (5, 1001), (32, 8192)),
    "matrices": (_covariances, (3, 37, 37), (8, 256, 256)),
    "images": (lambda count, _, *size: photos(count, *size) / 255, (1, 3, 97, 131), (4, 3, 240, 320)),
}
REGIONS = 49


def _features(_: Any, x: Tensor) -> nn.LocalFeatures:
    traits = torch.rand(*x.shape[:2], 6, device=x.device)
    xy, color, weight = traits[..., :2].contiguous(), traits[..., 2:5].contiguous(), traits[..., 5].contiguous()
    region = 7 * quantize(xy[..., 1], 7) + quantize(xy[..., 0], 7)
    return nn.LocalFeatures(values=x, xy=xy, mask=region >= 0, color=color, weight=weight, region=region)


@dataclasses.dataclass
class Row:
    """How a layer is built and called, and what it is compared with.

    Attributes:
        kind: One of ``INPUTS``.
        make: Builds the layer from the number of channels.
        plain: The same in plain PyTorch. Like ``call``, it takes the layer, the input and what ``given`` made of them.
        compile: Whether the plain form has anything for the compiler to fuse.
        limits: How far the outputs and the input's gradients may differ from the plain form's, relative to its norm.
        replaces: If there is no plain form, the averaging that a user would otherwise do.
        peers: The topic that times the layer's function beside other packages.
        same: Whether the layer only passes tensors on, or runs the plain form's own network, and so cannot gain.
    """

    kind: str
    make: Callable[[int], torch.nn.Module]
    plain: Callable | None = None
    call: Callable = lambda layer, x, _: layer(x)
    given: Callable = lambda layer, x: None
    compile: bool = True
    limits: tuple[float, ...] = (0.01, 0.05)
    replaces: Callable | None = None
    peers: str = ""
    same: bool = False


def _encoder(make: Callable, form: Callable | None = None, **options: Any) -> Row:
    """Timed as it is mostly used: each image's mean code."""
    whole = {"given": lambda layer, x: torch.zeros_like(x[..., 0], dtype=torch.int64)}
    return Row("rows", make, form, lambda layer, x, region: layer.pool(x, region, 1)[:, 0], **whole, **options)


def _placed(make: Callable, form: Callable | None = None, **options: Any) -> Row:
    return Row("rows", make, form, lambda layer, x, features: layer(features.replace(values=x)), _features, **options)


def _averaged(make: Callable) -> Row:
    def call(layer: torch.nn.Module, x: Tensor, features: nn.LocalFeatures) -> Tensor:
        return layer([features.replace(values=x)])

    def made(channels: int) -> nn.Fittable:
        return make([channels]).fit(torch.randn(200, channels))

    return Row("rows", made, None, call, _features, replaces=lambda _, x, f: x.mean(1))


def _by_region(make: Callable, **options: Any) -> Row:
    def call(layer: torch.nn.Module, x: Tensor, features: nn.LocalFeatures) -> Tensor:
        return layer(x, features.xy, features.region, REGIONS)

    return Row("rows", make, None, call, _features, peers="gmp", **options)


def _kernel(make: Callable, form: Callable, **options: Any) -> Row:
    others = {"given": lambda layer, x: F.normalize(torch.rand(4 * len(x), x.shape[1], device=x.device), p=1)}
    return Row("vectors", make, form, lambda layer, a, b: layer(a, b), **others, **options)


def _on_resnet(make: Callable, form: Callable) -> Row:
    def network(_: Any, x: Tensor) -> torch.nn.Module:
        return _resnet().to(x.device)

    return Row("images", lambda _: make(nn.Backbone(_resnet())), form, given=network, compile=False, same=True)


@cache
def _resnet() -> torch.nn.Module:
    return timm.create_model("resnet18").eval()


def _kernel_sum(width: int) -> nn.KernelSum:
    return nn.KernelSum([nn.IntersectionKernel(), nn.LinearKernel()], [width // 2, width - width // 2])


def _cell_words(_: int) -> nn.CellWords:
    return fit(nn.CellWords(128, roi_weight=0.25), [_CELLS(photos(2, 240, 320))], progress=False)


_CELLS = nn.CellFeatures(keypoints=50)
# Two iterations only approach the root, each in its own way.
_ITERATED = {"given": plain.steps_to_match, "limits": (0.1,)}
# The gradient of a signed root is ruled by the entries nearest zero, where rounding decides it.
_ROOTED = {"limits": (0.01,)}
LAYERS = {
    "SecondOrderPool": Row("maps", nn.SecondOrderPool, plain.second_order_pool, **_ITERATED),
    "SSNetPool": Row("maps", nn.SSNetPool, replaces=lambda layer, x, _: x.mean((2, 3))),
    "GeneralizedMaxPool": Row("maps", nn.GeneralizedMaxPool, plain.generalized_max_pool),
    "FisherPool": Row("maps", nn.FisherPool, plain.fisher_pool, **_ROOTED),
    "VLADPool": Row("maps", nn.VLADPool, plain.vlad_pool, **_ROOTED),
    "SpatialPyramidPool": Row("maps", nn.SpatialPyramidPool, plain.spatial_pyramid_pool, given=plain.cell_areas),
    "ScalePyramids": Row(
        "maps",
        lambda c: nn.ScalePyramids(c, 1),
        plain.pyramid,
        lambda layer, x, _: layer(flatten_maps(x)),
        plain.cell_areas,
    ),
    "SpatialPyramidMatchKernel": Row("maps", nn.SpatialPyramidMatchKernel, plain.pyramid_match, given=plain.cell_areas),
    "SecondOrder": Row("rows", nn.SecondOrder, plain.second_order, **_ITERATED),
    "WeightedSecondOrder": _placed(lambda c: nn.WeightedSecondOrder(c, REGIONS), replaces=lambda _, x, f: x.mean(1)),
    "SuperpixelPool": _by_region(
        lambda _: nn.SuperpixelPool(), replaces=lambda _, x, f: pool_regions(x, f.region, REGIONS, reduce="mean")
    ),
    "Averages": _averaged(nn.Averages),
    "WholeImage": _averaged(nn.WholeImage),
    "GMPWeights": _by_region(lambda _: nn.GMPWeights()),
    "PyramidPool": _placed(nn.PyramidPool, plain.pyramid_pool),
    "PooledCodes": _placed(
        lambda c: nn.PooledCodes(nn.FisherVector(c, iterations=5), alpha=0.5), plain.improved_fisher, **_ROOTED
    ),
    "FisherVector": _encoder(partial(nn.FisherVector, iterations=5), plain.fisher),
    "VLAD": _encoder(partial(nn.VLAD, iterations=5), plain.vlad),
    "HardAssignment": _encoder(partial(nn.HardAssignment, iterations=5), plain.hard),
    "SoftAssignment": _encoder(partial(nn.SoftAssignment, num_codewords=256, iterations=5), plain.soft),
    "LLC": _encoder(partial(nn.LLC, num_codewords=256, iterations=5), plain.llc),
    "SparseCoding": _encoder(partial(nn.SparseCoding, num_codewords=256, iterations=2), peers="codebooks"),
    "ReducedCodes": Row("rows", lambda c: nn.ReducedCodes(nn.FisherVector(c, 16), 64), plain.reduced_codes),
    "KMeans": Row("rows", lambda c: nn.KMeans(c, 256, iterations=5), plain.nearest),
    "GaussianMixture": Row("rows", lambda c: nn.GaussianMixture(c, 128, iterations=5), plain.posteriors),
    "Dictionary": Row("rows", lambda c: nn.Dictionary(c, 256, alpha=0.3, iterations=2), peers="codebooks"),
    "PCA": Row("rows", lambda c: nn.PCA(c, 32), plain.pca, compile=False),
    "Channels": _placed(lambda _: nn.Channels(0, 32), lambda _, x, f: x[..., :32], compile=False, same=True),
    "Thinning": _placed(lambda _: nn.Thinning(3), lambda _, x, f: x[:, ::3], compile=False, same=True),
    "FoldAcross": _placed(lambda _: nn.FoldAcross()),
    "OnValues": _placed(
        lambda c: nn.OnValues(nn.PCA(c, 32)), lambda layer, x, _: plain.pca(layer.stage, x), compile=False
    ),
    "Chain": _placed(
        lambda c: nn.Chain(nn.Channels(0, 48), nn.Channels(0, 32)),
        lambda _, x, f: x[..., :48][..., :32],
        compile=False,
        same=True,
    ),
    "Pick": Row(
        "rows", lambda _: nn.Pick(0), lambda _, x, f: [x][0], lambda pick, x, _: pick([x]), compile=False, same=True
    ),
    "Branches": _placed(lambda c: nn.Branches([nn.PyramidPool(c, spatial_levels=n) for n in (2, 3)]), plain.pyramids),
    "PatchColor": _placed(nn.PatchColor, plain.patch_color, compile=False),
    "CoordinateCoding": _placed(lambda c: nn.CoordinateCoding(c, 0.1), plain.coordinates),
    "PowerNorm": Row("vectors", lambda _: nn.PowerNorm(), plain.power_norm, **_ROOTED),
    "Sketch": Row("vectors", lambda c: nn.Sketch(c, c // 5), plain.sketch, given=plain.sketch_buckets),
    "IntersectionKernel": _kernel(lambda _: nn.IntersectionKernel(), plain.intersection, peers="match_kernels"),
    "Chi2Kernel": _kernel(lambda _: nn.Chi2Kernel(), plain.chi2, peers="match_kernels"),
    "LinearKernel": _kernel(lambda _: nn.LinearKernel(), lambda _, a, b: a @ b.T, compile=False),
    "KernelSum": _kernel(_kernel_sum, plain.kernel_sum),
    "MatrixLog": Row("matrices", lambda _: nn.MatrixLog(), plain.matrix_log, compile=False),
    "MatrixSqrt": Row("matrices", lambda _: nn.MatrixSqrt(), plain.matrix_sqrt, compile=False),
    "Backbone": _on_resnet(lambda backbone: backbone, lambda _, x, network: network.forward_features(x)),
    "CNNFeatures": _on_resnet(nn.CNNFeatures, plain.cnn_features),
    "FeatureMaps": _on_resnet(nn.FeatureMaps, plain.feature_maps),
    "LayerFeatures": _on_resnet(nn.LayerFeatures, plain.cnn_features),
    "DenseSIFT": Row("images", lambda _: nn.DenseSIFT(), peers="dense_sift"),
    "CellFeatures": Row("images", lambda _: _CELLS),
    "CellWords": Row("images", _cell_words, call=lambda layer, x, cells: layer(cells), given=lambda _, x: _CELLS(x)),
    "SLIC": Row("images", lambda _: nn.SLIC(), peers="regions"),
    "GestaltSaliency": Row(
        "images",
        lambda _: nn.GestaltSaliency(),
        call=lambda layer, x, labels: layer(x, labels),
        given=lambda _, x: nn.SLIC()(x),
        peers="regions",
    ),
    "Superpixels": Row("images", lambda _: nn.Superpixels(), call=lambda layer, x, _: layer(x)[1]),
    "SalientFeatures": Row("images", lambda _: nn.SalientFeatures(nn.DenseSIFT(), nn.Superpixels())),
}


def _output(function: Callable, *arguments: Any) -> Tensor:
    result = function(*arguments)
    result = result[0] if isinstance(result, list) else result
    return result.values if isinstance(result, nn.LocalFeatures) else result


def _work(function: Callable, layer: torch.nn.Module, x: Tensor, given: Any) -> Callable[[], tuple[Tensor, ...]]:
    """A call that gives the output and, if the input asks for one, its gradient; the weights' are computed too."""
    leaves = [x, *(weight for weight in layer.parameters() if weight.requires_grad)]
    upstream = cache(lambda shape: torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(x.device))

    def work() -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(x.requires_grad):
            y = _output(function, layer, x, given)
        if not x.requires_grad:
            return (y,)
        return y.detach(), torch.autograd.grad(y, leaves, upstream(y.shape), allow_unused=True)[0]

    return work


def _agree(row: Row, ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> None:
    assert all(part.isfinite().all() for part in (*ours, *theirs))
    for mine, other, limit in zip(ours, theirs, row.limits if row.plain else (), strict=False):
        error = (mine - other).float().norm() / other.float().norm()
        assert mine.shape == other.shape and error < limit, error


def _case(row: Row, shape: tuple[int, ...], device: torch.device, name: str) -> Case:
    x = INPUTS[row.kind][0](*shape).to(device)
    layer = row.make(shape[2 if row.kind == "rows" else 1]).to(device).eval()
    # Fitting would leave layers with a random start as fast as they were, and the others need rows to spare.
    if any(isinstance(part, nn.Fittable) and not (part.random_start or part.is_fitted) for part in layer.modules()):
        sample = INPUTS[row.kind][0](1, 8000, shape[2]).to(device)
        fit(layer, [_features(layer, sample) if row.given is _features else sample], progress=False)
    with torch.no_grad():
        given = row.given(layer, x)
    forward = _work(row.call, layer, x.detach(), given)
    x.requires_grad_(_output(row.call, layer, x.detach().requires_grad_(), given).requires_grad)

    forms = {"plain, eager": row.plain} if row.plain else {"averaging": row.replaces} if row.replaces else {}
    if row.plain and row.compile:
        forms["plain, compiled"] = torch.compile(row.plain, dynamic=False, fullgraph=True)
    notes = [row.replaces and "what it replaces", row.peers and f"peers are in {row.peers}"]
    return Case(
        name,
        _work(row.call, layer, x, given),
        {label: _work(form, layer, x, given) for label, form in forms.items()},
        partial(_agree, row),
        "; ".join(filter(None, notes)) or ("" if forms else "nothing like it"),
        forward if x.requires_grad else None,
        budget=0.05,
        goal=2 if row.plain and not row.same else 0,
    )


def cases(device: torch.device) -> Iterator[Lazy]:
    for name, row in LAYERS.items():
        _, small, (count, *rest) = INPUTS[row.kind]
        for shape in small, (count * (4 if device.type == "cuda" else 1), *rest):
            yield Lazy(f"{name}, {' x '.join(map(str, shape))}", partial(_case, row, shape, device))
