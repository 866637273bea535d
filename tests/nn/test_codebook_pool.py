import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ssnet_torch.nn.fisher import FisherPool
from ssnet_torch.nn.vlad import VLADPool
from tests.reference import encoders


@pytest.fixture(params=[FisherPool, VLADPool])
def pool(request, device):
    return request.param(12, reduce_to=6, num_codewords=4).to(device)


@pytest.fixture
def maps(device):
    return torch.randn(3, 12, 5, 4, device=device).relu()


def test_equals_the_literal_steps(pool, maps):
    with torch.no_grad():
        found = pool(maps)[1].cpu()
    pool, cells = pool.cpu().double(), maps[1].flatten(1).T.cpu().double()
    x, codebook = (cells - cells.mean()) / cells.square().mean().sqrt() @ pool.reduce.weight.T, pool.encoder.codebook
    if isinstance(pool, FisherPool):
        mean = encoders.fisher_codes(x, codebook.means, codebook.variances, codebook.priors).mean(0)
    else:
        mean = encoders.vlad_codes(x, codebook.centers, encoders.soft_codes(x, codebook.centers, 1.0)).mean(0)
    assert_close(found, F.normalize(mean.sign() * mean.abs().sqrt(), dim=0).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_scale_of_the_activations_has_no_effect(pool, maps, scale):
    assert_close(pool(scale * maps), pool(maps), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fill", [None, 0.0, 3.0])
def test_every_parameter_gets_a_finite_gradient(pool, maps, fill):
    maps = (maps if fill is None else torch.full_like(maps, fill)).requires_grad_()
    out = pool(maps)
    grads = torch.autograd.grad(out, [maps, *pool.parameters()], torch.randn_like(out))
    assert all(grad.isfinite().all() and (fill is not None or grad.any()) for grad in grads)


def test_gradcheck(pool, maps):
    assert torch.autograd.gradcheck(pool.double(), maps[:1, :, :2, :2].double().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("differentiated", [False, True])
def test_masks_and_nan(pool, maps, differentiated):
    mask = torch.zeros_like(maps[:, 0], dtype=torch.bool)
    mask[0, :3, :2] = mask[2] = True
    dirty = torch.where(mask[:, None], maps, torch.nan)
    dirty[2, 0, 0, 0] = torch.inf
    with torch.set_grad_enabled(differentiated):
        out = pool(dirty, mask)
        assert pool(maps[:0]).shape == (0, pool.out_features)
    assert_close(out[0], pool(maps[:1, :, :3, :2])[0], atol=1e-4, rtol=0)
    assert not out[1].any()
    assert out[2].isnan().all()


def test_half_precision(pool, maps):
    maps = maps.bfloat16()
    with torch.autocast(maps.device.type, torch.bfloat16):
        inside = pool(maps)
    assert_close(inside, pool(maps.float()))
    assert F.cosine_similarity(pool.bfloat16()(maps), inside).min() > 0.99


def test_exports(pool, maps):
    assert_close(torch.export.export(pool, (maps,)).module()(2 * maps), pool(maps), atol=1e-4, rtol=0)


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
