import numba
import numpy as np
import pytest

from ssnet_torch.kernels.vectors_numba import FEATURES, VECTOR, decay, load, store


@numba.njit
def exp_in_place(x):
    for i in range(0, len(x), VECTOR // x.itemsize):
        store(x, (i,), decay(load(x, (i,))))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_exponential_equals_numpys(dtype):
    x = np.concatenate([-np.geomspace(1e-9, 40, 1020), [0, -1e4, -np.inf, np.nan]]).astype(dtype)
    expected = np.exp(x.astype(np.float64))
    exp_in_place(x)
    # Without fused multiply-adds, reducing the argument rounds once more, by up to half of its last place at 40.
    roundings = 16 if "+fma" in FEATURES else 32
    np.testing.assert_allclose(x, expected, rtol=roundings * np.finfo(dtype).eps, atol=2 * np.finfo(dtype).tiny ** 0.5)
