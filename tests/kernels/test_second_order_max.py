import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.kernels.second_order_max.op import outer_max, outer_max_backward, outer_max_forward

SHAPES = [(0, 2, 3), (1, 1, 1), (2, 37, 3), (1, 9, 130)]


def broadcast(x):
    """Maxima, winners, an upstream gradient and the gradient that it gives, by autograd on the whole product."""
    x = x.detach().requires_grad_()
    rows, columns = torch.triu_indices(x.shape[2], x.shape[2], device=x.device)
    best, winner = (x[:, :, rows] * x[:, :, columns]).max(1)
    upstream = torch.randn_like(best)
    return best.detach(), winner.int(), upstream, torch.autograd.grad(best, x, upstream)[0]


@pytest.mark.parametrize("shape", [*SHAPES, (3, 300, 5), (2, 17, 385)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_operator_matches_the_broadcast_form(shape, dtype, device):
    x = torch.randn(shape, dtype=dtype, device=device)
    best, winner, upstream, gradient = broadcast(x)
    assert_close(outer_max(x), (best, winner), rtol=0, atol=0)
    assert_close(outer_max_backward(upstream, x, winner), gradient, rtol=1e-4, atol=1e-4)


def test_threads_share_the_work_without_changing_it():
    x, threads = torch.randn(3, 5, 300), torch.get_num_threads()
    best, winner, upstream, gradient = broadcast(x)
    torch.set_num_threads(4)
    try:
        results = *outer_max(x), outer_max_backward(upstream, x, winner)
    finally:
        torch.set_num_threads(threads)
    assert_close(results, (best, winner, gradient), rtol=1e-4, atol=1e-4)


def test_operator_keeps_nan(device):
    x = torch.randn(2, 5, 3, device=device)
    x[0, 2, 0] = torch.nan
    best = outer_max(x)[0]
    assert best[0, :3].isnan().all() and best[1].isfinite().all()


def test_opcheck(device):
    x = torch.randn(2, 4, 5, device=device).mT.requires_grad_()
    torch.library.opcheck(outer_max_forward, (x,))
    _, winner, upstream, _ = broadcast(x)
    torch.library.opcheck(outer_max_backward, (upstream, x.detach(), winner))


@pytest.mark.triton
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_triton_matches_the_broadcast_form(shape, triton_device):
    from ssnet_torch.kernels.second_order_max import cuda as loops

    x = torch.randn(shape, device=triton_device)
    best, winner, upstream, gradient = broadcast(x)
    results = *loops.forward(x), loops.backward(upstream, x, winner)
    assert_close(results, (best, winner, gradient), rtol=1e-4, atol=1e-4)


@pytest.mark.triton
def test_triton_keeps_nan(triton_device):
    from ssnet_torch.kernels.second_order_max import cuda as loops

    x = torch.randn(2, 5, 3, dtype=torch.float64, device=triton_device)
    x[0, 2, 0] = torch.nan
    assert_close(loops.forward(x)[0], broadcast(x)[0], equal_nan=True)


@pytest.mark.parametrize("pointer", ["*fp32", "*fp64"])
def test_triton_compiles_for_a_gpu(pointer, compile_for_gpu):
    from ssnet_torch.kernels.second_order_max import cuda as loops

    sizes = {"count": "i32", "width": "i32"}
    forward = {"x": pointer, "best": pointer, "winner": "*i32"} | sizes
    backward = {"grad": pointer, "x": pointer, "winner": "*i32", "grad_x": pointer} | sizes
    assert "st.global" in compile_for_gpu(loops.forward_kernel, forward, loops.FORWARD_BLOCKS)
    assert "atom." not in compile_for_gpu(loops.backward_kernel, backward, loops.BACKWARD_BLOCKS)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB of GPU memory")
    x = torch.randn(1030, 2, 2048, device="cuda")
    best, winner = outer_max(x)
    assert best.numel() > 2**31
    assert_close(best[-1:], broadcast(x[-1:])[0])
    assert_close(outer_max_backward(best, x, winner)[-1:], outer_max_backward(best[-1:], x[-1:], winner[-1:]))
