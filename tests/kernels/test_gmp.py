import pytest
import torch

from ssnet_torch.kernels.gmp.op import _spans, backward_op, forward_op, gmp_backward, gmp_forward, gmp_weights
from ssnet_torch.kernels.gmp.system import solve, solve_singly


def test_opcheck(device):
    codes = torch.randn(2, 4, 9, device=device).mT.requires_grad_()
    xy = torch.rand(2, 9, 2, device=device, requires_grad=True)
    torch.library.opcheck(forward_op, (codes, xy, torch.randint(-1, 3, (2, 9), device=device), 3, 1.0, 0.1, 1.0))


@pytest.mark.parametrize(("length", "width", "count"), [(60, 37, 5), (9, 1, 20), (700, 500, 2)])
def test_the_products_that_a_gpu_uses_equal_the_cpus_loops(length, width, count):
    codes, xy = torch.randn(2, length, width) / width**0.5, torch.rand(2, length, 2)
    inputs = codes, xy, torch.randint(-1, count, (2, length)), count, 1.0, 0.1, 0.7
    outputs, upstream = gmp_weights(*inputs), torch.randn(2, length, dtype=torch.float64)
    torch.testing.assert_close(gmp_forward(*inputs), outputs)
    gradients = (backward(upstream, *outputs, *inputs, True) for backward in (gmp_backward, backward_op))
    torch.testing.assert_close(*gradients)


def test_one_large_region_does_not_pad_the_small_ones():
    sizes = torch.tensor([500, 499] + [3] * 1000 + [2] * 10)
    assert list(_spans(sizes, spare=1000)) == [(0, 2, 500), (2, 1012, 3)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_forward_and_backward_synchronise_once(recwarn):
    codes = torch.randn(2, 90, 4, device="cuda", requires_grad=True)
    xy, region = torch.rand(2, 90, 2, device="cuda"), torch.randint(-1, 5, (2, 90), device="cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        gmp_weights(codes, xy, region, 5, 1.0, 0.1, 1.0)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in recwarn) == 1


def test_large_systems_are_solved_after_the_thread_count_was_set():
    rows, target = torch.randn(3, 200, 200, dtype=torch.float64), torch.randn(3, 200, dtype=torch.float64)
    matrix, threads = rows @ rows.mT + torch.eye(200), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        result = solve(matrix, target)
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close((matrix @ result[..., None])[..., 0], target)


def test_single_solves_pass_opcheck_and_gradcheck():
    rows = torch.randn(2, 2, 3, 5, dtype=torch.float64, requires_grad=True)
    target = torch.randn(2, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, b: solve_singly(x @ x.mT, b), (rows, target))
    torch.library.opcheck(solve_singly, ((rows @ rows.mT).detach().requires_grad_(), target))
