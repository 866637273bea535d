"""Our layers as a competent user would write them in plain PyTorch, without masks or guards.

Each function takes the layer, for its weights alone, the input, and whatever else the row gives it.
"""

import torch
import torch.nn.functional as F


def signed_root(x):
    return x.sign() * x.abs().clamp(min=1e-7).sqrt()


def power_norm(layer, x, _):
    return signed_root(x)


def pca(layer, x, _=None):
    return x if layer is None else F.linear(x - layer.mean, layer.weight)


def sketch_buckets(layer, x):
    place = layer.order.argsort()
    return place % layer.out_features, layer.signs[place].float()


def sketch(layer, x, buckets):
    return x.new_zeros(len(x), layer.out_features).index_add(1, buckets[0], x * buckets[1])


def patch_color(layer, x, features):
    return torch.cat([x, features.color @ x.new_tensor([[1, 0.5], [-1, 0.5], [0, -1]])], dim=2)


def coordinates(layer, x, features):
    return torch.cat([(1 - layer.alpha) ** 0.5 * x, layer.alpha**0.5 * features.xy], dim=2)


def _closeness(book, x):
    """Minus half the squared distances, but for a constant in each row."""
    return F.linear(x, book.centers, -0.5 * book.centers.square().sum(1))


def nearest(book, x, _=None):
    return _closeness(book, x).argmax(2)


def hard(layer, x, _):
    index = nearest(layer.codebook, x)
    return x.new_zeros(len(x), layer.out_features).scatter_add(1, index, torch.ones_like(x[..., 0])) / x.shape[1]


def _soft_shares(book, x):
    return (_closeness(book, x) / book.sigma**2).softmax(2)


def soft(layer, x, _):
    return _soft_shares(layer.codebook, x).mean(1)


def llc(layer, x, _):
    index = _closeness(layer.codebook, x).topk(layer.neighbors).indices
    offsets = F.embedding(index, layer.codebook.centers) - x[:, :, None]
    gram = offsets @ offsets.mT
    ridge = layer.ridge * gram.diagonal(dim1=2, dim2=3).sum(2)[..., None, None]
    system = gram + ridge * torch.eye(layer.neighbors, device=x.device)
    weights = torch.linalg.solve_ex(system, torch.ones_like(gram[..., :1])).result[..., 0]
    weights = (weights / weights.sum(2, keepdim=True)).flatten(1)
    return x.new_zeros(len(x), layer.out_features).scatter_add(1, index.flatten(1), weights) / x.shape[1]


def vlad(layer, x, _):
    centres, index = layer.codebook.centers, nearest(layer.codebook, x)
    residuals = x - F.embedding(index, centres)
    sums = x.new_zeros(len(x), *centres.shape).scatter_add(1, index[..., None].expand_as(x), residuals)
    return sums.flatten(1) / x.shape[1]


def posteriors(book, x, _=None):
    precision = 1 / book.variances
    bias = book.priors.log() - 0.5 * (book.log_variances + book.means.square() * precision).sum(1)
    return F.linear(torch.cat([x, x * x], 2), torch.cat([book.means * precision, -0.5 * precision], 1), bias).softmax(2)


def fisher(layer, x, _=None):
    book = layer.codebook
    shares, means = posteriors(book, x), book.means
    count, (sums, squares) = shares.sum(1)[..., None], (shares.mT @ torch.cat([x, x * x], 2)).chunk(2, dim=2)
    first = (sums - count * means) / book.variances.sqrt()
    second = ((squares - 2 * means * sums + count * means.square()) / book.variances - count) / 2**0.5
    return (torch.stack([first, second], dim=1) / book.priors.sqrt()[:, None]).flatten(1) / x.shape[1]


def improved_fisher(layer, x, _=None):
    return F.normalize(signed_root(fisher(layer.encoder, x)))


def reduced_codes(layer, x, _):
    book = layer.encoder.codebook
    z, shares = (x[:, :, None] - book.means) / book.variances.sqrt(), posteriors(book, x)
    scale = (shares * (shares > layer.min_share) / book.priors.sqrt())[..., None]
    return (torch.cat([z, (z * z - 1) / 2**0.5], dim=3) * scale).flatten(2) @ layer.weight.flatten(0, 1)


def _standard_cells(layer, maps):
    x = maps.flatten(2).mT
    return pca(layer.reduce, (x - x.mean((1, 2), keepdim=True)) * x.square().mean((1, 2), keepdim=True).rsqrt())


def fisher_pool(layer, maps, _):
    return improved_fisher(layer, _standard_cells(layer, maps))


def vlad_pool(layer, maps, _):
    x, book = _standard_cells(layer, maps), layer.encoder.codebook
    shares = _soft_shares(book, x)
    return F.normalize(signed_root((shares.mT @ x - shares.sum(1)[..., None] * book.centers).flatten(1) / x.shape[1]))


def generalized_max_pool(layer, maps, _):
    x = maps.flatten(2).mT
    x = x * x.square().sum(2, keepdim=True).mean(1, keepdim=True).rsqrt()
    system = x @ x.mT + layer.ridge * torch.eye(x.shape[1], device=x.device)
    return F.normalize((torch.linalg.solve_ex(system, torch.ones_like(x[..., :1])).result.mT @ x)[:, 0])


def pyramid_pool(layer, x, features):
    cells = [(side * features.xy).long() for side in layer.sides]
    members = [F.one_hot(at[..., 1] * side + at[..., 0], side**2) for at, side in zip(cells, layer.sides, strict=True)]
    return (F.normalize(torch.cat(members, dim=2).to(x.dtype), p=1).mT @ x).flatten(1)


def pyramids(branches, x, features):
    return torch.cat([pyramid_pool(branch, x, features) for branch in branches], dim=1) / len(branches) ** 0.5


def cell_areas(layer, maps):
    """``(21, H * W)``: each position's share in each cell of three levels, times the level's weight."""

    def shares(length, side):
        return torch.eye(length, device=maps.device).repeat_interleave(side, 0).view(side, length, -1).sum(1) / side

    levels = {1: 0.25, 2: 0.25, 4: 0.5}.items()
    return torch.cat([weight * torch.kron(*(shares(n, side) for n in maps.shape[2:])) for side, weight in levels])


def pyramid(layer, maps, areas):
    return F.normalize((areas @ maps.relu().flatten(2).mT).flatten(1), p=1)


def spatial_pyramid_pool(layer, maps, areas):
    return (maps.shape[1] * pyramid(layer, maps, areas)).clamp(min=1e-7).sqrt()


def pyramid_match(layer, maps, areas):
    scores = intersection(layer, pyramid(layer, maps, areas), layer.prototypes())
    return F.layer_norm(scores, scores.shape[1:], eps=1e-8)


def intersection(layer, a, b):
    return torch.minimum(a[:, None], b).sum(2)


def chi2(layer, a, b):
    return torch.exp(-((a[:, None] - b).square() / (a[:, None] + b + 1e-30)).sum(2))


def kernel_sum(layer, a, b):
    cut = layer.widths[0]
    return (intersection(layer, a[:, :cut], b[:, :cut]) + a[:, cut:] @ b[:, cut:].T) / 2


def _spectral(a, function):
    values, vectors = torch.linalg.eigh(a)
    return (vectors * function(values)[:, None]) @ vectors.mT


def matrix_log(layer, a, _):
    return _spectral(a, lambda values: (values + layer.eps).log())


def matrix_sqrt(layer, a, _):
    return _spectral(a, torch.sqrt)


def second_order(layer, x, steps):
    """The coupled, trace-scaled Newton-Schulz iteration, without the products that its ends do not need."""
    y, lead = x.mT @ x, 1.5 * torch.eye(x.shape[2], device=x.device)
    y = y / y.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    z = lead - 0.5 * y
    y = y @ z
    for left in reversed(range(steps - 1)):
        step = torch.baddbmm(lead, z, y, alpha=-0.5)
        y, z = y @ step, step @ z if left else None
    return _descriptor(y)


def second_order_pool(layer, maps, steps):
    return second_order(layer, pca(layer.reduce, maps.flatten(2).mT), steps)


def _descriptor(root):
    rows, columns = torch.triu_indices(*root.shape[1:], device=root.device)
    upper = root.flatten(1).gather(1, (rows * root.shape[1] + columns).expand(len(root), -1))
    return F.normalize(upper * torch.where(rows == columns, 1, 2**0.5))


def steps_to_match(layer, x):
    """The most plain steps that still leave a less accurate square root than the layer's."""
    ours, x = layer(x[:2]), x[:2] if x.ndim == 3 else pca(layer.reduce, x[:2].flatten(2).mT)
    exact = _descriptor(_spectral((x.mT @ x).double(), lambda values: values.clamp(min=0).sqrt()))
    errors = ((second_order(layer, x, steps) - exact).norm() for steps in range(2, 30))
    return next(steps for steps, error in enumerate(errors, start=1) if error < (ours - exact).norm())


def feature_maps(layer, images, network):
    mean, std = (images.new_tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    resized = F.interpolate(images, (224, 224), mode="bilinear", antialias=True)
    return network.forward_features((resized - mean) / std)


def cnn_features(layer, images, network):
    return feature_maps(layer, images, network).flatten(2).mT
