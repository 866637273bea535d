import sys
from unittest import mock

import pytest
import torch

from ssnet_torch import functional as SF
from ssnet_torch.kernels import operators


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "ssnet_torch.kernels.trial_cuda", raising=False)
    operators._triton_works.cache_clear()
    yield
    operators._triton_works.cache_clear()


def test_a_missing_triton_is_reported_once(without_triton):
    with pytest.warns(UserWarning, match="would stay on the GPU") as caught:
        assert not operators._triton_works() and not operators._triton_works()
    assert len(caught) == 1


def test_a_missing_compiler_is_named(without_triton, monkeypatch):
    trial = mock.Mock(**{"launch.side_effect": RuntimeError("Failed to find C compiler")})
    monkeypatch.setitem(sys.modules, "ssnet_torch.kernels.trial_cuda", trial)
    with pytest.warns(UserWarning, match="Failed to find C compiler"):
        assert not operators._triton_works()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_without_triton_gives_the_cpus_results(without_triton):
    def work(images):
        rows = images.requires_grad_()[:, 0]
        scores = SF.saliency(images, SF.slic(images, 4), 4), SF.second_order_max(rows), SF.chi2_kernel(*rows)
        return *scores, *torch.autograd.grad(sum(part.sum() for part in scores), images)

    images = torch.rand(2, 3, 9, 12)
    with pytest.warns(UserWarning, match="Triton cannot run here"):
        found = work(images.cuda())
    assert all(part.is_cuda for part in found)
    torch.testing.assert_close(found, work(images), check_device=False, rtol=1e-4, atol=1e-4)
