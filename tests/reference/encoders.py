"""The encoders' equations, in float64, for ``(N, C)`` rows."""

import torch


def posteriors(x, means, variances, priors):
    density = torch.distributions.Normal(means, variances.sqrt()).log_prob(x[:, None]).sum(2)
    shares = (density + priors.log()).softmax(1)
    return shares * (shares > 1e-6)


def fisher_codes(x, means, variances, priors):
    z = (x[:, None] - means) / variances.sqrt()
    shares = posteriors(x, means, variances, priors)[..., None]
    first, second = shares * z / priors.sqrt()[:, None], shares * (z**2 - 1) / (2 * priors).sqrt()[:, None]
    return torch.cat([first.flatten(1), second.flatten(1)], dim=1)


def hard_codes(x, codebook):
    return torch.eye(len(codebook), dtype=x.dtype)[torch.cdist(x, codebook).argmin(1)]


def soft_codes(x, codebook, sigma, neighbors=None):
    distances = (x[:, None] - codebook).square().sum(2)
    if neighbors:
        distances = distances.masked_fill(distances > distances.sort(1).values[:, neighbors - 1, None], torch.inf)
    return (-distances / (2 * sigma**2)).softmax(1)


def vlad_codes(x, codebook, assignments):
    return (assignments[..., None] * (x[:, None] - codebook)).flatten(1)


@torch.no_grad()
def llc_codes(x, codebook, neighbors, ridge):
    """Each row's constrained least squares, through its Lagrange system."""
    codes = torch.zeros(len(x), len(codebook), dtype=x.dtype)
    for row, code in zip(x, codes, strict=True):
        near = (codebook - row).norm(dim=1).argsort()[:neighbors]
        atoms = codebook[near]
        system = torch.ones(neighbors + 1, neighbors + 1, dtype=x.dtype)
        system[:-1, :-1] = atoms @ atoms.T + ridge * (atoms - row).square().sum() * torch.eye(neighbors, dtype=x.dtype)
        system[-1, -1] = 0
        code[near] = torch.linalg.solve(system, torch.cat([atoms @ row, row.new_ones(1)]))[:-1]
    return codes


def pool(codes, region, count, reduce):
    """``(R, F)`` from ``(N, F)`` codes."""
    parts = [codes[region == label] for label in range(count)]
    combine = torch.mean if reduce == "mean" else torch.amax
    return torch.stack([combine(part, 0) if len(part) else codes.new_zeros(codes.shape[1]) for part in parts])
