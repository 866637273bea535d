import numpy as np
import pytest
import scipy.linalg
import torch
from torch.testing import assert_close

from ssnet_torch.nn.second_order.pooling import MatrixLog, MatrixSqrt

LAYERS = {
    "log": (MatrixLog(0.01), lambda t: np.log(t + 0.01)),
    "sqrt": (MatrixSqrt(), np.sqrt),
    "iterated": (MatrixSqrt(30), np.sqrt),
}
SPECTRA = {"identity": np.ones(64), "rank_3": np.pad([1.0, 2.0, 3.0], (0, 61)), "close": 1 + 1e-12 * np.arange(64)}


def with_spectrum(t):
    vectors = np.linalg.qr(np.random.default_rng(0).normal(size=(len(t), len(t))))[0]
    return torch.tensor(vectors @ np.diag(t) @ vectors.T)[None]


def test_layers_match_scipy(device):
    a = with_spectrum(np.arange(1.0, 6))
    assert_close(MatrixLog(0.5)(a.to(device))[0].cpu().numpy(), scipy.linalg.logm(a[0].numpy() + 0.5 * np.eye(5)))
    for iterations in (None, 5):
        assert_close(MatrixSqrt(iterations)(a.to(device))[0].cpu().numpy(), scipy.linalg.sqrtm(a[0].numpy()))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("scale", [1, 1e8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_tied_and_zero_eigenvalues(name, spectrum, scale, dtype, device):
    layer, function = LAYERS[name]
    t = SPECTRA[spectrum] * scale
    a = with_spectrum(t).to(device, dtype).requires_grad_()
    result, expected = layer(a), with_spectrum(function(t))
    assert (result.cpu() - expected).norm() < 1e-4 * max(1, expected.norm())
    assert torch.autograd.grad(result, a, torch.randn_like(result))[0].isfinite().all()


@pytest.mark.parametrize("layer", [MatrixLog(), *map(MatrixSqrt, [None, 1, 2, 5])])
@pytest.mark.parametrize("t", [[1.0, 1.0, 1.0], [0.01, 2.0, 2 + 1e-12]], ids=["identity", "close"])
def test_gradients_for_any_upstream(layer, t, device):
    assert torch.autograd.gradcheck(layer, with_spectrum(t).to(device).requires_grad_())


@pytest.mark.parametrize("iterations", [None, 5, 30])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_singular_matrix_rounded_to_half_precision(iterations, dtype, device):
    a, expected = with_spectrum(SPECTRA["rank_3"]), with_spectrum(np.sqrt(SPECTRA["rank_3"]))
    result = MatrixSqrt(iterations)(a.to(device, dtype))
    assert result.dtype == torch.float32
    # The Powers-Stormer inequality bounds how far the rounding of a matrix can move its root.
    assert (result.cpu() - expected).norm() ** 2 < torch.linalg.matrix_norm(a.to(dtype) - a, "nuc")


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_one_bad_matrix_leaves_the_others_alone(name, poison, device):
    layer = LAYERS[name][0]
    a = with_spectrum([1.0, 2.0, 3.0]).to(device).repeat(2, 1, 1)
    a[0, 0, 1] = poison
    assert layer(a)[0].isnan().all()
    assert_close(layer(a)[1:], layer(a[1:]))
    assert layer(a[:0]).shape == (0, 3, 3)


def test_matrices_must_be_square():
    with pytest.raises(ValueError, match=r"\(B, C, C\)"):
        MatrixLog()(torch.ones(2, 3, 4))
