import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ssnet_torch import fit
from ssnet_torch.nn.codebooks.fisher import FisherPool
from ssnet_torch.nn.codebooks.vlad import VLADPool


@pytest.fixture(params=[FisherPool, VLADPool])
def pool(request, device):
    return request.param(12, reduce_to=6, num_codewords=4).to(device)


@pytest.fixture
def maps(device):
    return torch.randn(3, 12, 5, 4, device=device).relu()


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_scale_of_the_activations_has_no_effect(pool, maps, scale):
    assert_close(pool(scale * maps), pool(maps), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fill", [None, 0.0, 3.0])
def test_every_parameter_gets_a_finite_gradient(pool, maps, fill):
    maps = (maps if fill is None else torch.full_like(maps, fill)).requires_grad_()
    out = pool(maps)
    grads = torch.autograd.grad(out, [maps, *pool.parameters()], torch.randn_like(out))
    assert all(grad.isfinite().all() and (fill is not None or grad.any()) for grad in grads)


@pytest.mark.parametrize("size", [(1, 1), (5, 4)], ids=["cells_projected", "sums_projected"])
def test_vlad_pool_is_its_encoder_on_the_reduced_cells(size, device):
    pool = fit(VLADPool(12, reduce_to=6, num_codewords=4), [torch.randn(8, 12, 5, 4).relu()], progress=False).to(device)
    maps = torch.randn(1, 12, *size, device=device)
    cells = ((maps - maps.mean()) / maps.square().mean().sqrt()).flatten(2).mT
    code = pool.encoder(pool.reduce(cells)).mean(1)
    assert_close(pool(maps), F.normalize(code.sign() * code.abs().sqrt()), atol=1e-4, rtol=0)


def test_learns_what_average_pooling_cannot_see(pool, device):
    def batch():
        labels = torch.randint(2, (32,), device=device)
        maps = torch.randn(32, 12, 4, 4, device=device)
        maps[:, 0] *= 0.5 + 2 * labels[:, None, None]
        return 300 * (maps - maps.mean((2, 3), keepdim=True)), labels

    model = torch.nn.Sequential(pool, torch.nn.Linear(pool.out_features, 2, device=device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(60):
        maps, labels = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(maps), labels).backward()
        optimizer.step()
    maps, labels = batch()
    assert (model(maps).argmax(1) == labels).float().mean() > 0.9
