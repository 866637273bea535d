"""Second-order pooling against the broadcast maximum, dense eigendecompositions and plain Newton-Schulz steps."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.timing import Case
from ssnet_torch.functional.second_order.pooling import second_order_log, second_order_max, second_order_sqrt

Pooling = Callable[[Tensor], Tensor]


def upper(a: Tensor) -> Tensor:
    rows, columns = torch.triu_indices(a.shape[1], a.shape[1], device=a.device)
    return a.flatten(1).gather(1, (rows * a.shape[1] + columns).expand(len(a), -1))


def broadcast_max(x: Tensor) -> Tensor:
    return upper((x[:, :, :, None] * x[:, :, None, :]).amax(1))


class DenseLog(torch.autograd.Function):
    """``logm`` with the Daleckii-Krein backward, since that of ``eigh`` is not finite on tied eigenvalues."""

    @staticmethod
    def forward(ctx, a):
        t, vectors = torch.linalg.eigh(a)
        ctx.save_for_backward(t, vectors)
        return (vectors * t.log()[:, None]) @ vectors.mT

    @staticmethod
    def backward(ctx, grad):
        t, vectors = ctx.saved_tensors
        gap = t[:, :, None] - t[:, None]
        loewner = torch.where(gap == 0, 1 / t[:, None], (gap / t[:, None]).log1p() / gap)
        return vectors @ (loewner * (vectors.mT @ grad @ vectors)) @ vectors.mT


def dense_log(x: Tensor, eps: float, logm: Pooling) -> Tensor:
    return upper(logm(x.mT @ x / x.shape[1] + eps * torch.eye(x.shape[2], device=x.device)))


def plain_sqrt(x: Tensor, iterations: int) -> Tensor:
    """The coupled, trace-scaled iteration, without the products that its first and last steps do not need."""
    a = x.mT @ x / x.shape[1]
    trace = a.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    lead = 1.5 * torch.eye(x.shape[2], device=x.device)
    y = a / trace
    z = lead - 0.5 * y
    y = y @ z
    for done in range(2, iterations + 1):
        step = torch.baddbmm(lead, z, y, alpha=-0.5)
        y = y @ step
        if done < iterations:
            z = step @ z
    return upper(y * trace.sqrt())


def error(value: Tensor, exact: Tensor) -> float:
    return ((value - exact).norm() / exact.norm()).item()


def both_ways(pooling: Pooling, x: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    x = x.detach().requires_grad_()
    width = x.shape[2] * (x.shape[2] + 1) // 2
    upstream = torch.randn(len(x), width, generator=torch.Generator().manual_seed(0)).to(x.device)

    def work() -> tuple[Tensor, Tensor]:
        pooled = pooling(x)
        return pooled.detach(), torch.autograd.grad(pooled, x, upstream)[0]

    return work


def close(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> None:
    for mine, other in zip(ours, theirs, strict=True):
        assert error(mine, other) < 1e-2


def _case(name: str, x: Tensor, ours: Pooling, others: dict[str, Pooling], agree: Callable = close) -> Case:
    work = "{}, forward and backward, B={} N={} C={}".format(name, *x.shape)
    return Case(work, both_ways(ours, x), {label: both_ways(other, x) for label, other in others.items()}, agree)


def maximum(device: torch.device, large: bool) -> Case:
    """Eagerly, the broadcast form holds all B x N x C x C products, and is several times slower still."""
    x = torch.randn((32, 49, 512) if large else (3, 49, 130), device=device)
    others = {"broadcast and `amax`, compiled": torch.compile(broadcast_max, dynamic=False)}
    return _case("Second-order max", x, second_order_max, others)


def logarithm(device: torch.device, large: bool) -> Case:
    logs = {"dense `eigh`": DenseLog.apply}
    if importlib.util.find_spec("spd_learn"):
        from spd_learn.functional import matrix_log

        logs["spd-learn"] = matrix_log.apply
    x = torch.randn((8, 80, 1000) if large else (5, 196, 128), device=device)
    others = {label: partial(dense_log, eps=1e-2, logm=logm) for label, logm in logs.items()}
    return _case("Matrix log", x, partial(second_order_log, eps=1e-2), others)


def square_root(device: torch.device, large: bool) -> Case:
    """The plain iteration takes its usual five steps, and then the most that leave it less accurate than our four."""
    shape = (32, 49, 256) if large else (8, 256, 128)
    # The singular values fall as a power law, as those of a network's features do.
    x = torch.randn(shape, device=device) * torch.arange(1, shape[2] + 1, device=device) ** -0.6
    exact, ours = second_order_sqrt(x[:2].double()), partial(second_order_sqrt, iterations=4)
    steps, reached = 5, error(ours(x[:2]), exact)
    while steps < 30 and error(plain_sqrt(x[:2], steps + 1), exact) >= reached:
        steps += 1

    def agree(mine: tuple[Tensor, Tensor], other: tuple[Tensor, Tensor]) -> None:
        assert error(mine[0][:2], exact) <= error(other[0][:2], exact) < 0.5

    others = {
        f"{count} plain steps (error {error(plain_sqrt(x[:2], count), exact):.0e})": partial(
            plain_sqrt, iterations=count
        )
        for count in (5, steps)
    }
    # Compiling the plain steps gains under a tenth, since they are all products.
    return _case(f"Square root in 4 steps (error {reached:.0e})", x, ours, others, agree)
