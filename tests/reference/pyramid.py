"""DSPMK Eq. 1-3 and the two histogram kernels, as printed, in float64."""

import torch


def level_histogram(one_map, level):
    """Eq. 1 for a ``(C, H, W)`` map. Repeating each position makes the grid divide it, and shares it by area."""
    side, (_, height, width) = 2**level, one_map.shape
    fine = one_map.detach().double().cpu().clamp(min=0).repeat_interleave(side, 1).repeat_interleave(side, 2)
    sums = torch.cat([cell.sum((1, 2)) for band in fine.split(height, 1) for cell in band.split(width, 2)])
    return sums / sums.sum()


def dspmk(first, second, levels=3):
    last = levels - 1
    s = [torch.minimum(level_histogram(first, level), level_histogram(second, level)).sum() for level in range(levels)]
    return sum((s[level] - s[level + 1]) / 2 ** (last - level) for level in range(last)) + s[last]


def dspmk_gram(maps, others, levels=3):
    return torch.tensor([[dspmk(x, y, levels) for y in others] for x in maps], dtype=torch.float64)


def pair_sums(a, b, chi2):
    x, y = a.double()[:, None], b.double()[None]
    return ((x - y) ** 2 / (x.abs() + y.abs()) if chi2 else torch.minimum(x, y)).sum(2)
