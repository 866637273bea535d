"""Second-order pooling against the broadcast maximum, dense eigendecompositions and plain Newton-Schulz steps."""

import importlib.util
from collections.abc import Callable, Iterator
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


def training_case(
    name: str, x: Tensor, ours: Pooling, label: str, plain: Pooling, goal: float, agree: Callable = close
) -> Case:
    # After eight compilations of one function, Dynamo would run it eagerly.
    torch.compiler.reset()
    compiled = torch.compile(lambda x: plain(x), dynamic=False)
    alternatives = {f"{label}, eager": both_ways(plain, x), f"{label}, compiled": both_ways(compiled, x)}
    return Case(f"{name}, forward and backward, {size(x)}", both_ways(ours, x), alternatives, agree, goal=goal)


def size(x: Tensor) -> str:
    return "B={} N={} C={}".format(*x.shape)


def decaying(shape: tuple[int, int, int], device: torch.device) -> Tensor:
    """Features whose singular values fall as a power law, as those of a CNN's do."""
    return torch.randn(shape, device=device) * torch.arange(1, shape[2] + 1, device=device) ** -0.6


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
    name = f"Square root, {iterations} steps (error {reached:.0e})"
    return training_case(
        name, x, ours, f"{steps} plain steps", plain, 10 if x.is_cpu and x.shape[1] <= 49 else 2, agree
    )


def log_cases(x: Tensor, eps: float = 1e-2) -> Iterator[Case]:
    logs = {"dense eigh": DenseLog.apply}
    if importlib.util.find_spec("spd_learn"):
        from spd_learn.functional import matrix_log

        logs["spd-learn"] = matrix_log.apply
    ours = partial(second_order_log, eps=eps)
    others = {label: partial(dense_log, eps=eps, logm=logm) for label, logm in logs.items()}
    for passes, work in {"forward": partial, "forward and backward": both_ways}.items():
        alternatives = {label: work(other, x) for label, other in others.items()}
        yield Case(f"Matrix log, {passes}, {size(x)}", work(ours, x), alternatives, close, goal=20 if x.is_cpu else 10)


def cases(device: torch.device) -> Iterator[Case]:
    for shape in [(8, 80, 1000), (32, 49, 256), (3, 500, 130)]:
        x = torch.randn(shape, device=device)
        yield training_case(
            "Second-order max", x, second_order_max, "broadcast and amax", broadcast_max, 25 if x.is_cpu else 5
        )

    for shape in [(8, 80, 1000), (5, 37, 333)]:
        yield from log_cases(torch.randn(shape, device=device))

    yield sqrt_case(decaying((32, 49, 256), device), 5, same_accuracy=False)
    for shape in [(32, 49, 256), (32, 196, 256), (32, 784, 256), (7, 300, 171)]:
        yield sqrt_case(decaying(shape, device), 4, same_accuracy=True)
