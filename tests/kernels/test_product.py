import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.core.products import matmul
from ssnet_torch.kernels import product as kernel
from ssnet_torch.kernels.product import multiply, product

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def drawn(*shape, dtype=torch.float32):
    """Whole numbers, whose sums are exact: by rows, by columns, or with gaps that hold NaN."""
    x, layout = torch.randint(-9, 10, shape, dtype=dtype), int(torch.randint(3, ()))
    if layout == 2:
        return torch.stack([x, torch.full_like(x, torch.nan)], dim=-1)[..., 0]
    return x.mT.contiguous().mT if layout else x


@pytest.fixture
def always_looped(monkeypatch):
    monkeypatch.setattr(kernel, "_outruns_blas", lambda: True)
    monkeypatch.setattr(kernel, "_LEAST_WORK", 1)
    monkeypatch.setattr(kernel, "_LEAST_MATRIX", 1)


@each_dtype
@pytest.mark.parametrize("batches", [((), ()), ((3,), ()), ((), (3,)), ((3,), (3,)), ((2, 1), (3,)), ((1,), (2,))])
def test_equals_torch_at_any_size_and_layout(batches, dtype):
    for m, k, n in [(1, 1, 1), (6, 384, 256), (7, 385, 257), *torch.randint(1, 150, (12, 3)).tolist(), (13, 900, 600)]:
        a, b = drawn(*batches[0], m, k, dtype=dtype), drawn(*batches[1], k, n, dtype=dtype)
        exact = a @ b
        for base in None, torch.arange(n, dtype=dtype), drawn(m, 1, dtype=dtype), drawn(*exact.shape, dtype=dtype):
            expected = exact if base is None else exact + base
            assert multiply(a, b, base, False).equal(expected)
        if batches == ((3,), (3,)):
            assert multiply(a, b, None, True).equal(exact.sum(0))


def test_nan_stays_in_its_row_and_its_column():
    a, b = torch.randn(2, 11, 19), torch.randn(2, 19, 35)
    a[0, 10, 18], b[1, 18, 34] = torch.nan, torch.inf
    assert_close(multiply(a, b, None, False), a @ b, equal_nan=True)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_first_and_second_derivatives(batch, always_looped):
    shapes = (2, 5, 4), (*batch, 4, 3), (3,)
    a, b, bias = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    for inputs in (a, b, bias), (a.mT.contiguous().mT, b.mT.contiguous().mT, bias):
        assert torch.autograd.gradcheck(matmul, inputs) and torch.autograd.gradgradcheck(matmul, inputs)


def test_compiled_models_use_the_loop_and_portable_ones_do_not(always_looped):
    class Square(torch.nn.Module):
        def forward(self, x):
            return product(x, x)

    x, graphs = torch.randn(4, 4), []
    compiled = torch.compile(Square(), fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_close(compiled(x), x @ x)
    assert "ssnet_torch" in graphs[0]
    assert "ssnet_torch" not in torch.export.export(Square(), (x,)).graph_module.code


def test_an_export_holds_for_batches_on_both_sides_of_the_threshold():
    class Square(torch.nn.Module):
        def forward(self, x):
            return product(x, x)

    x = drawn(20, 64, 64).contiguous()
    program = torch.export.export(Square(), (x[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert program.module()(x).equal(x @ x)


def test_an_empty_batch(always_looped):
    empty, matrix = torch.ones(0, 4, 4), torch.ones(4, 4)
    assert product(empty, matrix).shape == product(matrix, empty).shape == (0, 4, 4)


def test_the_loops_touch_no_freed_memory():
    """With these settings glibc hands large blocks back as soon as they are freed, so that such a use crashes."""
    code = """
import torch
from ssnet_torch.functional import gmp_weights
from ssnet_torch.kernels.product import multiply

x, xy = torch.rand(1, 500, 500, requires_grad=True), torch.rand(1, 500, 2)
multiply(x.detach(), x.detach(), None, False)
gmp_weights(x, xy, torch.zeros(1, 500).long(), 1, lambda1=1.0, lambda2=0.1).sum().backward()
"""
    settings = {"MALLOC_MMAP_THRESHOLD_": "4096", "MALLOC_TRIM_THRESHOLD_": "0"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)


def test_sizes_that_do_not_match_are_refused():
    with pytest.raises(RuntimeError, match="Cannot multiply"):
        multiply(torch.ones(3, 4), torch.ones(5, 3), None, False)


def test_opcheck():
    torch.library.opcheck(multiply, (torch.randn(2, 3, 4), torch.randn(4, 5), torch.randn(5), False))
