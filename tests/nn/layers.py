"""The table of layers. Listing one here gives it every test in test_contract.py and test_export.py."""

import copy
import functools
from functools import partial

import scipy.linalg
import torch
import torch.nn.functional as F

import ssnet_torch
from ssnet_torch import nn
from ssnet_torch.functional.core.masks import masked
from tests.functional.codebooks.test_sparse_code import scikit_learn_codes
from tests.nn.cases import (
    LABELS,
    REGIONS,
    SALIENCY,
    STEPS,
    C,
    Case,
    Subject,
    features,
    fields,
    images,
    joined,
    maps,
    matrices,
    over_features,
    over_labels,
    over_layers,
    over_regions,
    over_scales,
    passed_on,
    rows,
    vectors,
)
from tests.reference import dense_sift, encoders, gmp, pyramid, ssnet
from tests.reference.ssnet import unit


def averages(pool, x):
    roots = torch.stack([signed_root(x[:, ::k, ::k].mean((1, 2))) for k in (1, 2)])
    return torch.cat([unit(part) for part in (roots - pool.mean.view(2, C)) / pool.spread.view(2, C)]) / 2**0.5


def whole_image(pool, x):
    first = averages(pool, x)
    a, b, c = unit(pool.weight @ first)
    second = torch.stack([a * a, 2**0.5 * a * b, 2**0.5 * a * c, b * b, 2**0.5 * b * c, c * c])
    return torch.cat([first, second]) / 2**0.5


def projected(pca, x):
    return (x - pca.mean) @ pca.weight.T


def reduced(pool, x):
    return x if pool.reduce is None else projected(pool.reduce, x)


def signed_root(x):
    return x.sign() * x.abs().sqrt()


def histograms(x):
    return torch.cat([pyramid.level_histogram(x, level) / share for level, share in enumerate([4, 4, 2])])


def second_order_pool(mode, exact=False):
    return Case(
        lambda c=C, d=4: nn.SecondOrderPool(c, d, mode, iterations=None if exact else STEPS),
        lambda pool, x: ssnet.descriptor(reduced(pool, ssnet.cells(x)[0]), mode),
    )


def wide_second_order(mode):
    """With more channels than rows, which takes the N x N path."""
    return Case(
        lambda: nn.SecondOrder(2 * C, mode, iterations=STEPS),
        lambda layer, x: ssnet.descriptor(torch.cat([x, x.abs()], dim=1), mode),
        rows,
        lambda layer, x, mask: layer(torch.cat([x, x.nan_to_num().abs()], dim=2), mask),
    )


def generalized_max_pool(pool, x):
    values = ssnet.cells(x)[0]
    return unit(gmp.generalized_max_pool(values, values.square().sum(1).mean().item()))


def ssnet_over_blocks(pool, x):
    values, xy = ssnet.cells(x)
    return ssnet.weighted_second_order(reduced(pool, values), xy, ssnet.blocks(*x.shape[1:]))


def ssnet_over_labels(pool, x):
    values, xy = ssnet.cells(x)
    region = ssnet.labels_at(LABELS, xy)
    return ssnet.weighted_second_order(reduced(pool, values), xy, region, (SALIENCY / 2).double()[region])


def codebook_pool(codes):
    def reference(pool, x):
        values = ssnet.cells(x)[0]
        values = reduced(pool, (values - values.mean()) / values.square().mean().sqrt())
        return unit(signed_root(codes(pool.encoder.codebook, values).mean(0)))

    return reference


def prototype_scores(layer, x):
    grids = (10 * layer.logits).exp().mT.unflatten(2, (4, 4))
    scores = torch.stack([pyramid.dspmk(x, grid) for grid in grids])
    return (scores - scores.mean()) / (scores.var(correction=0) + 1e-8).sqrt()


def fisher(book, x):
    return encoders.fisher_codes(x, book.means, book.variances, book.priors)


def hard(book, x):
    return encoders.hard_codes(x, book.centers)


def soft(book, x, neighbors=None):
    return encoders.soft_codes(x, book.centers, book.sigma, neighbors)


def soft_vlad(book, x):
    return encoders.vlad_codes(x, book.centers, soft(book, x))


def encoder(make, codes):
    """Both of an encoder's paths: each region's mean code, and then each row's own."""

    def reference(layer, x):
        single = codes(getattr(layer, "codebook", layer), x)
        return torch.cat([encoders.pool(single, *fields(x, "region"), REGIONS, "mean"), single])

    def call(layer, x, mask):
        return torch.cat([layer.pool(x, features(x, mask).region, REGIONS), layer(x, mask)], dim=1)

    return Case(make, reference, rows, call)


def gmp_weights(layer, x):
    return gmp.gmp_weights(x[None], *(field[None] for field in fields(x, "xy", "region")), REGIONS, 1.0, 0.1)[0]


def quarters(layer, x):
    across, down = (fields(x, "xy")[0] >= 0.5).long().T
    return torch.cat([x.amax(0), encoders.pool(x, 2 * down + across, 4, "max").flatten()])


def pooled_codes(layer, x):
    codes, (across, down) = soft_vlad(layer.encoder.codebook, x), (fields(x, "xy")[0] >= 0.5).long().T
    cells = [unit(signed_root(cell)) / 2 for cell in encoders.pool(codes, 2 * down + across, 4, "mean")]
    return unit(torch.cat([unit(signed_root(codes.mean(0))), *cells]))


def patch_color(layer, x):
    red, green, blue = fields(x, "color")[0].T
    return torch.column_stack([x, 2 * (red - green), red + green - 2 * blue])


def kernel(make, reference):
    """Each input holds a row for either side, so that both get gradients. An image's output is its own pair's."""
    return Case(
        make,
        lambda layer, x: reference(x[:1], x[1:])[0],
        lambda count: torch.rand(count, 2, C),
        lambda layer, x, mask: layer(x[:, 0], x[:, 1]).diagonal()[:, None],
    )


def matrix_root(layer, a):
    return torch.tensor(scipy.linalg.sqrtm(a.numpy()))


def root_sift(layer, x):
    descriptors = torch.tensor(dense_sift.dense_sift(x[0].numpy(), 3, 2))
    return (descriptors / descriptors.sum(1, keepdim=True)).sqrt()


def folded(layer, x):
    across, down = fields(x, "xy")[0].T
    return torch.column_stack([x, 0.5 - (across - 0.5).abs(), down])


def with_position(layer, x):
    return torch.cat([x, torch.tensor([[0.6 * u - 0.3, 0.6 * v - 0.3, 0.15] for u, v in fields(x, "xy")[0]])], dim=1)


def shares(x, weighted=True):
    """Each row's weight over the number of rows at its scale."""
    weight, scale = fields(x, "weight", "scale")
    return torch.stack([(w if weighted else w / w) / (scale == s).sum() for w, s in zip(weight, scale, strict=True)])


def weighted_moments(layer, x):
    return ssnet.descriptor(shares(x).sqrt()[:, None] * x)


def weighted_mean(layer, x):
    return unit(shares(x) @ x)


def region_rows(layer, x):
    """Values, position and share: of each region, which together get three quarters, and then of each single row."""
    xy, region, weight = fields(x, "xy", "region", "weight")
    sums = gmp.pool_regions(x[None], region[None], REGIONS, gmp_weights(layer, x)[None])[0]
    means = encoders.pool(torch.column_stack([xy, weight]), region, REGIONS, "mean")
    regions = torch.column_stack([sums, means[:, :2], 0.75 * means[:, 2] / means[:, 2].sum()])
    return torch.cat([regions, torch.column_stack([x, xy, 0.25 * shares(x) / shares(x).sum()])])


def with_a_token(pool, x, mask):
    """Two layers, of which the last has the first row's first four values as its class token."""
    return pool([features(x, mask), features(x[..., 2:], mask).replace(token=masked(x, mask)[:, :1, :4])])


def each_layer():
    """The first two layers are of one shape, and so share a batch."""
    reducers = {
        name: nn.OnValues(nn.PCA(C - (name == "b"), width)) for name, width in zip("abc", (4, 4, 3), strict=True)
    }
    return nn.EachLayer(reducers, {"moments": partial(nn.WeightedMoments, iterations=STEPS), "mean": nn.WeightedMean})


def three_layers(x):
    return x, x[..., :-1], x.flip(-1)


def pools_of_each_layer(layer, x):
    values = [projected(chain[1].stage, own) for chain, own in zip(layer.reduce, three_layers(x), strict=True)]
    return torch.cat([pool(None, own) for pool in (weighted_moments, weighted_mean) for own in values])


def with_energy(values):
    energy = values.square().sum(1)
    return torch.column_stack([values, energy / energy.max()])


class FixedSuperpixels(nn.Superpixels):
    """The same labels and saliency for every image. A 2 x 2 map's cells lie in the regions 0, 1, 3 and 3."""

    def forward(self, x):
        return LABELS.to(x.device).expand(x.shape[0], -1, -1), SALIENCY.to(x.device).expand(x.shape[0], -1)


def in_salient_regions(values):
    """Each cell with its region and that one's saliency. Region 1 is the least salient, and is left out."""
    extra = values.new_tensor([[0, 1], [1, 0], [3, 2], [3, 2]])
    return torch.cat([values, extra], dim=1) * values.new_tensor([[1], [0], [1], [1]])


def network(make, cells, then=lambda values: values):
    """A stage around one convolution. ``cells`` finds ``(B, N, C)`` in its output, which ``then`` makes of the maps."""

    def reference(layer, x):
        weight, bias = layer.parameters()
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        x = x if isinstance(layer, nn.Backbone) else (x - mean) / std
        return then(ssnet.cells(F.conv2d(x, weight, bias, 16))[0])

    return Case(
        lambda: make(torch.nn.Conv2d(3, 4, 16, 16)), reference, images, lambda layer, x, mask: cells(layer(x)), True
    )


# Inductor compiles these.
MAIN_POOLS = {
    "SecondOrderPool": second_order_pool("sqrt"),
    "GeneralizedMaxPool": Case(lambda c=C, d=4: nn.GeneralizedMaxPool(c), generalized_max_pool),
    "GeMPool": Case(
        lambda c=C, d=4: nn.GeMPool(c), lambda pool, x: unit((x.clamp(min=1e-6) ** 3).mean((1, 2)) ** (1 / 3))
    ),
    "SSNetPool": Case(lambda c=C, d=4: nn.SSNetPool(c, d, iterations=STEPS), ssnet_over_blocks),
    "FisherPool": Case(lambda c=C, d=4: nn.FisherPool(c, d, 3), codebook_pool(fisher)),
    "VLADPool": Case(lambda c=C, d=4: nn.VLADPool(c, d, 3), codebook_pool(soft_vlad)),
    "SpatialPyramidPool": Case(
        lambda c=C, d=4: nn.SpatialPyramidPool(c), lambda pool, x: (len(x) * histograms(x)).sqrt()
    ),
}
POOLS = MAIN_POOLS | {
    "SecondOrderPool-exact": second_order_pool("sqrt", exact=True),
    "SecondOrderPool-log": second_order_pool("log"),
    "SecondOrderPool-max": second_order_pool("max"),
    "SSNetPool-labels": Case(
        lambda c=C, d=4: nn.SSNetPool(c, d, iterations=STEPS), ssnet_over_labels, call=over_labels
    ),
    "SpatialPyramidMatchKernel": Case(lambda c=C, d=4: nn.SpatialPyramidMatchKernel(c, 3, 5), prototype_scores),
}
LAYERS = POOLS | {
    "PCA": Case(lambda: nn.PCA(C, 4, whiten=0.5), projected, rows),
    "GaussianMixture": Case(
        lambda: nn.GaussianMixture(C, 3),
        lambda book, x: encoders.posteriors(x, book.means, book.variances, book.priors),
        rows,
    ),
    "Dictionary": Case(
        lambda: nn.Dictionary(C, 4, iterations=2), lambda book, x: scikit_learn_codes(x, book.atoms, 0.15), rows
    ),
    "HardAssignment": encoder(lambda: nn.HardAssignment(C, 4), hard),
    "SoftAssignment": encoder(lambda: nn.SoftAssignment(C, 4), soft),
    "SoftAssignment-local": encoder(lambda: nn.SoftAssignment(C, 4, neighbors=2), lambda book, x: soft(book, x, 2)),
    "LLC": encoder(lambda: nn.LLC(C, 4, neighbors=3), lambda book, x: encoders.llc_codes(x, book.centers, 3, 1e-4)),
    "SparseCoding": encoder(
        lambda: nn.SparseCoding(C, 4, iterations=2),
        lambda book, x: scikit_learn_codes(F.normalize(x), book.atoms, 0.15).abs(),
    ),
    "VLAD": encoder(lambda: nn.VLAD(C, 3), lambda book, x: encoders.vlad_codes(x, book.centers, hard(book, x))),
    "FisherVector": encoder(lambda: nn.FisherVector(C, 3), fisher),
    "ReducedCodes": encoder(
        lambda: nn.ReducedCodes(nn.FisherVector(C, 3), 7, min_share=0),
        lambda layer, x: fisher(layer.encoder.codebook, x) @ layer.projection,
    ),
    "CoordinateCoding": Case(
        lambda: nn.CoordinateCoding(C, 0.36),
        lambda layer, x: torch.cat([0.8 * x, 0.6 * fields(x, "xy")[0]], dim=1),
        rows,
        lambda *arguments: over_features(*arguments).values,
    ),
    "Channels": Case(lambda: nn.Channels(0, 4), lambda layer, x: x[:, :4], rows, passed_on),
    "FoldAcross": Case(nn.FoldAcross, folded, rows, partial(passed_on, names=["xy"])),
    "UnitLength": Case(nn.UnitLength, lambda layer, x: F.normalize(x), rows, passed_on),
    "SaliencyFloor": Case(
        lambda: nn.SaliencyFloor(0.25),
        lambda layer, x: torch.column_stack([x, (1 + 3 * fields(x, "weight")[0]) / 4]),
        rows,
        partial(passed_on, names=["weight"]),
    ),
    "AppendPosition": Case(lambda: nn.AppendPosition(C, 0.3), with_position, rows, passed_on),
    "PoolRegions": Case(
        lambda: nn.PoolRegions(REGIONS, singles=0.25), region_rows, rows, partial(passed_on, names=["xy", "weight"])
    ),
    "WeightedMoments": Case(lambda: nn.WeightedMoments(C, iterations=STEPS), weighted_moments, rows, over_features),
    "WeightedMean": Case(lambda: nn.WeightedMean(C), weighted_mean, rows, over_features),
    "FirstOrder": Case(
        lambda: nn.FirstOrder({-2: C, -1: 4}),
        lambda layer, x: torch.cat([unit(x[0, :4]), unit(shares(x, weighted=False) @ x)]),
        rows,
        with_a_token,
    ),
    "EachLayer": Case(
        each_layer,
        pools_of_each_layer,
        rows,
        lambda layer, x, mask: layer([features(y, mask) for y in three_layers(x)]),
    ),
    "Thinning": Case(lambda: nn.Thinning(2), lambda layer, x: x[::2], rows, passed_on),
    "OnValues": Case(lambda: nn.OnValues(nn.PCA(C, 4)), lambda layer, x: projected(layer.stage, x), rows, passed_on),
    "Chain": Case(
        lambda: nn.Chain(nn.Channels(0, C - 1), nn.OnValues(nn.PCA(C - 1, 4))),
        lambda chain, x: projected(chain[1].stage, x[:, :-1]),
        rows,
        passed_on,
    ),
    "Pick": Case(
        lambda: nn.Pick(1),
        lambda layer, x: x,
        rows,
        lambda pick, x, mask: passed_on(lambda f: pick([None, f]), x, mask),
    ),
    "Branches": Case(
        lambda: nn.Branches([nn.PyramidPool(C, spatial_levels=1, reduce=how) for how in ("mean", "max")], [3, 4]),
        lambda layer, x: torch.cat([0.6 * x.mean(0), 0.8 * x.amax(0)]),
        rows,
        over_features,
    ),
    "PatchColor": Case(lambda: nn.PatchColor(C, 2.0), patch_color, rows, passed_on),
    "PooledCodes": Case(
        lambda: nn.PooledCodes(nn.VLAD(C, 3, soft=True), alpha=0.5, spatial_levels=2), pooled_codes, rows, over_features
    ),
    "GMPWeights": Case(nn.GMPWeights, gmp_weights, rows, over_regions),
    "SuperpixelPool": Case(
        nn.SuperpixelPool,
        lambda pool, x: gmp.pool_regions(x[None], fields(x, "region")[0][None], REGIONS, gmp_weights(pool, x)[None])[0],
        rows,
        over_regions,
    ),
    "WeightedSecondOrder": Case(
        lambda: nn.WeightedSecondOrder(C, REGIONS, iterations=STEPS),
        lambda layer, x: ssnet.weighted_second_order(x, *fields(x, "xy", "region", "weight", "scale")),
        rows,
        over_features,
    ),
    "SecondOrder": wide_second_order("sqrt"),
    "SecondOrder-log": wide_second_order("log"),
    "PyramidPool": Case(lambda: nn.PyramidPool(C, spatial_levels=2, reduce="max"), quarters, rows, over_features),
    "Averages": Case(lambda: nn.Averages([C], 2), averages, call=over_layers),
    "WholeImage": Case(lambda: nn.WholeImage([C], 2, reduce_to=3), whole_image, call=over_layers),
    "ScalePyramids": Case(
        lambda: nn.ScalePyramids(C, 2),
        lambda pool, x: torch.cat([histograms(x[:, ::k, ::k]) for k in (1, 2)]) / 2,
        call=over_scales,
    ),
    "MatrixLog": Case(
        lambda: nn.MatrixLog(0.5), lambda layer, a: torch.tensor(scipy.linalg.logm(a + 0.5 * torch.eye(C))), matrices
    ),
    "MatrixSqrt": Case(nn.MatrixSqrt, matrix_root, matrices),
    # The iteration adds a ridge as large as its input's rounding.
    "MatrixSqrt-iterated": Case(lambda: nn.MatrixSqrt(5), matrix_root, matrices, rounds=True),
    "PowerNorm": Case(nn.PowerNorm, lambda layer, x: signed_root(x), vectors),
    "Sketch": Case(
        lambda: nn.Sketch(C, 4, seed=int(torch.randint(1000, (), device="cpu"))),
        lambda layer, x: torch.stack([(x[layer.order] * layer.signs)[bucket::4].sum() for bucket in range(4)]),
        vectors,
    ),
    "IntersectionKernel": kernel(nn.IntersectionKernel, lambda a, b: pyramid.pair_sums(a, b, chi2=False)),
    "Chi2Kernel": kernel(nn.Chi2Kernel, lambda a, b: (-pyramid.pair_sums(a, b, chi2=True)).exp()),
    "LinearKernel": kernel(nn.LinearKernel, lambda a, b: a @ b.T),
    "KernelSum": kernel(
        lambda: nn.KernelSum([nn.IntersectionKernel(), nn.LinearKernel()], [2, C - 2]),
        lambda a, b: (pyramid.pair_sums(a[:, :2], b[:, :2], chi2=False) + a[:, 2:] @ b[:, 2:].T) / 2,
    ),
    "DenseSIFT": Case(
        lambda: nn.DenseSIFT(3, (2,)),
        root_sift,
        lambda count: torch.rand(count, 1, 9, 11).repeat(1, 3, 1, 1),
        lambda layer, x, mask: layer(x).values,
    ),
    "Backbone": network(nn.Backbone, lambda layers: layers[0].flatten(2).mT),
    "CNNFeatures": network(lambda net: nn.CNNFeatures(net, (32,)), lambda found: found.values),
    "FeatureMaps": network(lambda net: nn.FeatureMaps(nn.Backbone(net), 32), lambda found: found.flatten(2).mT),
    "LayerFeatures": network(lambda net: nn.LayerFeatures(nn.Backbone(net), (32,)), lambda found: found[0].values),
    "LayerFeatures-saliency": network(
        lambda net: nn.LayerFeatures(nn.Backbone(net), (32,), saliency=True),
        lambda found: joined(found[0], "weight"),
        with_energy,
    ),
    "SalientFeatures": network(
        lambda net: nn.SalientFeatures(nn.CNNFeatures(net, (32,)), FixedSuperpixels(4), ratio=0.6),
        lambda found: joined(found, "region", "weight"),
        in_salient_regions,
    ),
}

# Their second derivatives raise.
BY_EIGENVALUES = {"SecondOrderPool-exact", "SecondOrderPool-log", "SecondOrder-log", "MatrixLog", "MatrixSqrt"}
BASES = {nn.Encoder, nn.Fittable}
NOT_DIFFERENTIABLE = {nn.KMeans, nn.SLIC, nn.GestaltSaliency, nn.Superpixels, nn.CellFeatures, nn.CellWords}


@functools.cache
def _fitted(name):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return ssnet_torch.fit(Subject(LAYERS[name]), [LAYERS[name].sample(24)], progress=False)


def fitted(name, device):
    return copy.deepcopy(_fitted(name)).to(device)


def full_mask(name, x):
    """The mask that keeps all of the input, for the layers that take one."""
    where = {maps: (slice(None), 0), rows: (..., 0)}.get(LAYERS[name].sample)
    return where and torch.ones_like(x[where], dtype=torch.bool)


def inputs(name, device, count=2):
    """A batch, and a mask that leaves out the end of its first image."""
    x = LAYERS[name].sample(count).to(device)
    if (mask := full_mask(name, x)) is not None:
        mask[:1, ..., -2:] = False
    return x, mask
