"""Second-order pooling against the broadcast maximum, a dense eigendecomposition and plain Newton-Schulz steps."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.timing import Case
from ssnet_torch.functional.second_order import second_order_log, second_order_max, second_order_sqrt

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


def dense_log(x: Tensor, eps: float) -> Tensor:
    return upper(DenseLog.apply(x.mT @ x / x.shape[1] + eps * torch.eye(x.shape[2], device=x.device)))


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


def training_case(name: str, x: Tensor, ours: Pooling, label: str, plain: Pooling, agree: Callable = close) -> Case:
    compiled = torch.compile(lambda x: plain(x), dynamic=False)
    alternatives = {f"{label}, eager": both_ways(plain, x), f"{label}, compiled": both_ways(compiled, x)}
    return Case(f"{name}, forward and backward, {size(x)}", both_ways(ours, x), alternatives, agree)


def size(x: Tensor) -> str:
    return "B={} N={} C={}".format(*x.shape)


def sqrt_case(x: Tensor, iterations: int, *, same_accuracy: bool) -> Case:
    """The plain iteration takes as many steps as ours, or the most that still leave it less accurate than ours."""
    exact = second_order_sqrt(x[:2].double())
    ours = partial(second_order_sqrt, iterations=iterations)
    steps, reached = iterations, error(ours(x[:2]), exact)
    while same_accuracy and steps < 30 and error(plain_sqrt(x[:2], steps + 1), exact) >= reached:
        steps += 1

    def agree(mine: tuple[Tensor, Tensor], other: tuple[Tensor, Tensor]) -> None:
        assert error(mine[0][:2], exact) <= error(other[0][:2], exact) < 0.5

    plain = partial(plain_sqrt, iterations=steps)
    name = f"square root, {iterations} steps (error {reached:.0e})"
    return training_case(name, x, ours, f"{steps} plain steps", plain, agree)


def cases(device: torch.device) -> Iterator[Case]:
    for shape in [(8, 80, 1000), (32, 49, 256), (3, 500, 130)]:
        x = torch.randn(shape, device=device)
        yield training_case("second-order max", x, second_order_max, "broadcast and amax", broadcast_max)

    x = torch.randn(8, 80, 1000, device=device)
    ours, dense = partial(second_order_log, eps=1e-2), partial(dense_log, eps=1e-2)
    yield Case(f"matrix log, forward, {size(x)}", partial(ours, x), {"dense eigh": partial(dense, x)}, close)
    name = f"matrix log, forward and backward, {size(x)}"
    yield Case(name, both_ways(ours, x), {"dense eigh": both_ways(dense, x)}, close)

    # Singular values that fall as a power law, as those of a CNN's features do.
    decay = torch.arange(1, 257, device=device) ** -0.6
    yield sqrt_case(torch.randn(32, 49, 256, device=device) * decay, 5, same_accuracy=False)
    for count in (49, 196, 300, 784):
        yield sqrt_case(torch.randn(32, count, 256, device=device) * decay, 4, same_accuracy=True)
