"""GMP weights over uneven regions, against one padded batched solve in the same precision."""

import functools

import torch

from benchmarks.timing import Case
from ssnet_torch.functional.regions.gmp import gmp_weights

LAMBDA1, LAMBDA2 = 1.0, 0.1


def _solve_blocks(codes, xy, rows, mask):
    block = (codes[rows] * mask[..., None]).double()
    gram = block @ block.mT
    near = torch.exp(-torch.cdist(xy[rows].double(), xy[rows].double(), p=1) / 2) * (mask[:, None] & mask[..., None])
    matrix = gram @ gram + LAMBDA1 * gram + LAMBDA2 * near + torch.diag_embed(~mask)
    return torch.linalg.solve_ex(matrix, gram.sum(-1, keepdim=True)).result[..., 0].float()


def _padded(codes, xy, region, num_regions, solve_blocks):
    """Every region padded to the size of the largest."""
    label = (region + num_regions * torch.arange(len(region), device=region.device)[:, None]).flatten()
    sizes = label.bincount()
    place = torch.arange(int(sizes.max()), device=region.device)
    mask = place < sizes[:, None]
    rows = label.argsort(stable=True)[((sizes.cumsum(0) - sizes)[:, None] + place) * mask]
    weights = solve_blocks(codes.flatten(0, 1), xy.flatten(0, 1), rows, mask)
    return codes.new_zeros(len(label)).index_add(0, rows.flatten(), weights.flatten()).view_as(region)


def _superpixel_like(batch, side, per_side):
    """A grid of features, each in the region of the nearest point of a coarser, jittered grid."""

    def grid(count):
        return (torch.cartesian_prod(torch.arange(count), torch.arange(count)) + 0.5) / count

    xy = grid(side).expand(batch, -1, -1)
    centres = grid(per_side) + (torch.rand(batch, per_side**2, 2) - 0.5) / per_side
    return xy.contiguous(), torch.cdist(xy, centres).argmin(2)


def _run(weigh, codes, xy, region, num_regions):
    codes = codes.detach().requires_grad_()
    weights = weigh(codes, xy, region, num_regions)
    return weights.detach(), *torch.autograd.grad(weights.sum(), codes)


def case(device: torch.device, large: bool) -> Case:
    batch, side, channels, per_side = (4, 70, 512, 10) if large else (32, 14, 256, 5)
    xy, region = (x.to(device) for x in _superpixel_like(batch, side, per_side))
    codes = torch.nn.functional.normalize(torch.randn(batch, side**2, channels, device=device), dim=2)
    contenders = {
        "ours": functools.partial(gmp_weights, lambda1=LAMBDA1, lambda2=LAMBDA2),
        "a padded solve": functools.partial(_padded, solve_blocks=_solve_blocks),
        "a compiled padded solve": functools.partial(_padded, solve_blocks=torch.compile(_solve_blocks, dynamic=True)),
    }
    runs = {name: functools.partial(_run, weigh, codes, xy, region, per_side**2) for name, weigh in contenders.items()}
    work = f"GMP weights, forward and backward, B={batch} N={side**2} C={channels} R={per_side**2}"
    return Case(work, runs.pop("ours"), runs, functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5))
