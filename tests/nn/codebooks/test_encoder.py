import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ssnet_torch.functional.codebooks.sparse_code import sparse_code
from ssnet_torch.nn.codebooks.assignment import LLC, HardAssignment, SoftAssignment, SparseCoding
from ssnet_torch.nn.codebooks.fisher import FisherVector
from ssnet_torch.nn.codebooks.reduced_codes import ReducedCodes
from ssnet_torch.nn.codebooks.vlad import VLAD
from tests.reference import encoders as literal


def fisher(x, book):
    return literal.fisher_codes(x, book.means, book.variances, book.priors)


def soft(x, book, neighbors=None):
    return literal.soft_codes(x, book.centers, book.sigma, neighbors)


def hard(x, book):
    return literal.hard_codes(x, book.centers)


ENCODERS = {
    "hard": (lambda: HardAssignment(4, 6), hard),
    "soft": (lambda: SoftAssignment(4, 6), soft),
    "local soft": (lambda: SoftAssignment(4, 6, neighbors=3), lambda x, book: soft(x, book, 3)),
    "llc": (lambda: LLC(4, 6, neighbors=3), lambda x, book: literal.llc_codes(x, book.centers, 3, 1e-4)),
    "sparse": (
        lambda: SparseCoding(4, 6, iterations=2),
        lambda x, book: sparse_code(F.normalize(x)[None], book.atoms)[0].abs(),
    ),
    "signed sparse": (
        lambda: SparseCoding(4, 6, alpha=0.5, normalize=False, absolute=False, iterations=2),
        lambda x, book: sparse_code(x[None], book.atoms, 0.5)[0],
    ),
    "vlad": (lambda: VLAD(4, 3), lambda x, book: literal.vlad_codes(x, book.centers, hard(x, book))),
    "soft vlad": (lambda: VLAD(4, 3, soft=True), lambda x, book: literal.vlad_codes(x, book.centers, soft(x, book))),
    "fisher": (lambda: FisherVector(4, 3), fisher),
    "reduced": (lambda: ReducedCodes(FisherVector(4, 3), 7, min_share=0), fisher),
}


@pytest.fixture(params=ENCODERS)
def name(request):
    return request.param


@pytest.fixture
def encoder(name, device):
    encoder, rows = ENCODERS[name][0]().to(device), torch.randn(200, 4, device=device)
    if name == "reduced":
        encoder.encoder.codebook.fit(rows)
        return encoder.fit(rows)
    encoder.codebook.fit(rows)
    return encoder


@pytest.fixture
def x(device):
    return torch.randn(2, 4, 9, device=device).mT


@pytest.fixture
def region(device):
    return torch.tensor([[0, 0, 0, 3, 1, 1, -1, 0, 1], [2, -1, 2, 2, 0, 1, 3, 3, 3]], device=device)


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_equals_the_literal_codes(name, encoder, x, region, reduce, differentiated):
    partitions = [(region, 4), (region.clamp(max=0), 1)]
    dirty = torch.where(region[..., None] >= 0, x, torch.nan)
    with torch.set_grad_enabled(differentiated):
        codes, pooled = encoder(dirty, region >= 0).cpu(), encoder.pool_partitions(dirty, partitions, reduce).cpu()
    encoder.cpu().double()
    for b, rows in enumerate(x.cpu().double()):
        if name == "reduced":
            expected = fisher(rows, encoder.encoder.codebook) @ encoder.projection
        else:
            expected = ENCODERS[name][1](rows, encoder.codebook)
        assert_close(codes[b].double(), expected * (region[b, :, None].cpu() >= 0), atol=1e-4, rtol=1e-4)
        parts = [literal.pool(expected, labels[b].cpu(), count, reduce) for labels, count in partitions]
        assert_close(pooled[b].double(), torch.cat(parts), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("how", ["single", "mean", "max"])
def test_gradients(name, encoder, x, region, how):
    def run(x, *_):
        return encoder(x, region >= 0) if how == "single" else encoder.pool(x, region, 4, how)

    parameters = list(encoder.double().parameters())
    x = x.double().requires_grad_()
    if name == "hard":
        assert not run(x).requires_grad
        return
    assert torch.autograd.gradcheck(run, [x, *parameters], fast_mode=True)
    dirty = torch.where(region[..., None] >= 0, x.detach(), torch.nan)
    dirty[0, :2] = 0
    grads = torch.autograd.grad(run(dirty.requires_grad_()).sum(), [dirty, *parameters])
    assert all(grad.isfinite().all() for grad in grads)
    assert not grads[0][region < 0].any()


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_stays_in_its_image(encoder, x, region, value, differentiated):
    dirty = x.clone()
    dirty[0, 0, 0] = value
    with torch.set_grad_enabled(differentiated):
        assert encoder(dirty)[0, 0].isnan().all()
        for reduce in ("mean", "max"):
            pooled = encoder.pool(dirty, region, 4, reduce)
            assert pooled[0].isnan().all()
            assert_close(pooled[1:], encoder.pool(x[1:], region[1:], 4, reduce))


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize(("batch", "length"), [(0, 9), (2, 0)])
def test_empty_input(encoder, x, region, batch, length, differentiated):
    x, region = x[:batch, :length], region[:batch, :length]
    with torch.set_grad_enabled(differentiated):
        assert encoder(x).shape == (batch, length, encoder.out_features)
        for reduce in ("mean", "max"):
            assert_close(encoder.pool(x, region, 4, reduce), x.new_zeros(batch, 4, encoder.out_features))


def test_an_unfitted_encoder_says_so(name):
    with pytest.raises(RuntimeError, match="not fitted"):
        ENCODERS[name][0]().pool(torch.zeros(1, 2, 4), torch.zeros(1, 2, dtype=torch.int64), 1)


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_soft_codes_pool_alike_in_several_steps(reduce):
    encoder = SoftAssignment(2, 2048, random_start=True)
    x, region = torch.randn(1, 1100, 2), torch.arange(1100)[None] // 400
    assert_close(encoder.pool(x, region, 4, reduce)[0], literal.pool(encoder(x)[0], region[0], 4, reduce))
