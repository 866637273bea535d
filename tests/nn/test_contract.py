"""What every differentiable layer promises, and what the drop-in pools promise besides. layers.py lists them."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import ssnet_torch
from ssnet_torch import nn
from tests.nn.cases import Subject, maps, rows
from tests.nn.layers import (
    BASES,
    BY_EIGENVALUES,
    LAYERS,
    MAIN_POOLS,
    NOT_DIFFERENTIABLE,
    POOLS,
    fitted,
    full_mask,
    inputs,
)

each_layer = pytest.mark.parametrize("name", LAYERS)
each_with_gradients = pytest.mark.parametrize("name", [name for name in LAYERS if name != "HardAssignment"])
each_masked = pytest.mark.parametrize("name", [name for name, case in LAYERS.items() if case.sample in (maps, rows)])
each_pool = pytest.mark.parametrize("name", POOLS)
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])


def assert_near(found, expected, tolerance=1e-4):
    """Compare tensors, or lists of them, by the length of their difference relative to their own."""
    for a, b in zip(*(x if isinstance(x, list) else [x] for x in (found, expected)), strict=True):
        assert a.shape == b.shape
        a, b = a.detach().cpu().double(), b.detach().cpu().double()
        assert (a - b).norm() <= tolerance * b.norm()


def differentiate(subject, x, mask=None, autocast=None):
    """The output, the input's gradient and all the parameters' gradients joined. An unused parameter is an error."""
    x, parameters = x.detach().requires_grad_(), [p for p in subject.parameters() if p.requires_grad]
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        output = subject(x, mask)
    if not output.requires_grad:  # Gradcheck allows this only of an output that is constant nearby.
        return [output, torch.zeros_like(x), x.new_zeros(0)]
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    gradient, *others = torch.autograd.grad(output, [x, *parameters], upstream)
    return [output.detach(), gradient, torch.cat([x.new_zeros(0), *(other.flatten() for other in others)])]


@torch.no_grad()
def literal(name, subject, x):
    layer = copy.deepcopy(subject.layer).to("cpu", torch.float64)
    return torch.stack([LAYERS[name].reference(layer, one) for one in x.cpu().double()])


def fill_masked(x, mask, value):
    return torch.where(mask[:, None] if x.ndim == 4 else mask[..., None], x, value)


def largest_allocation(function, *arguments):
    """In bytes. Unlike a dispatch mode, the profiler also sees inside custom operators."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*arguments)
    return max(max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events())


def test_every_exported_layer_is_listed():
    exported = {getattr(nn, name) for name in nn.__all__}
    layers = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, torch.nn.Module)}
    assert not layers - BASES - NOT_DIFFERENTIABLE - {type(case.make()) for case in LAYERS.values()}


@each_layer
def test_equals_its_reference(name, device):
    subject, x = fitted(name, device), inputs(name, device)[0]
    expected, strided = literal(name, subject, x), x.mT.contiguous().mT
    with torch.no_grad():
        assert_near(subject(strided), expected)
    assert_near(differentiate(subject, strided)[0], expected)
    precise = subject.double()(x.double())
    assert precise.dtype == torch.float64
    assert_near(precise, expected, 1e-6)


@each_layer
def test_gradcheck(name, device):
    subject, (x, mask) = fitted(name, device).double(), inputs(name, device)
    variables = [x.double().requires_grad_(), *subject.parameters()]
    assert torch.autograd.gradcheck(lambda x, *_: subject(x, mask), variables, fast_mode=True, nondet_tol=1e-10)


@each_layer
def test_float32_gradients_equal_those_that_gradcheck_sees(name, device):
    """Some kernels serve float32 only."""
    subject, (x, mask) = fitted(name, device), inputs(name, device)
    found = differentiate(subject, x, mask)
    assert_near(found, differentiate(subject.double(), x.double(), mask), 2e-3)


@each_with_gradients
def test_second_derivatives_are_right_or_raise(name, device):
    subject, (x, mask) = fitted(name, device).double(), inputs(name, device)
    check = partial(torch.autograd.gradgradcheck, fast_mode=True, nondet_tol=1e-10)
    # With fewer cells than channels, pools take another path.
    for cells, kept in [(x, mask), *([(x[:, :, :1, :3], mask[:, :1, :3])] if name in POOLS else [])]:
        arguments = (
            lambda x, *_, kept=kept: subject(x, kept),
            [cells.double().requires_grad_(), *subject.parameters()],
        )
        if name in BY_EIGENVALUES:
            with pytest.raises(NotImplementedError, match="no second derivative"):
                check(*arguments)
        else:
            assert check(*arguments)


@each_with_gradients
def test_per_sample_gradients_equal_autograds(name, device):
    subject, (x, mask) = fitted(name, device), inputs(name, device)
    parameters = {key: value for key, value in subject.named_parameters() if value.requires_grad}

    def loss(parameters, x, mask):
        return (
            torch.func.functional_call(subject, parameters, (x[None], mask if mask is None else mask[None])).sin().sum()
        )

    gradient, masks = torch.func.grad(loss, (0, 1)), [None] * 2 if mask is None else mask
    alone = [gradient(parameters, *one) for one in zip(x, masks, strict=True)]
    found = [torch.cat([part.flatten() for part in (*own.values(), of_x)]) for own, of_x in alone]
    for index, one in enumerate(x.requires_grad_()):
        value = loss(parameters, one, masks[index])
        expected = torch.autograd.grad(value, [*parameters.values(), one])
        assert_near(found[index], torch.cat([part.flatten() for part in expected]), 1e-3)
    if name != "ReducedCodes":  # It picks the codewords by their values, which vmap cannot follow and says so.
        own, of_x = torch.func.vmap(gradient, (None, 0, None if mask is None else 0))(parameters, x, mask)
        assert_near(list(torch.cat([part.flatten(1) for part in (*own.values(), of_x)], dim=1)), found, 1e-3)


@each_with_gradients
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_gradient(name, reentrant, device):
    subject, (x, mask) = fitted(name, device), inputs(name, device)
    found = []
    for run in (subject, partial(checkpoint, subject, use_reentrant=reentrant)):
        subject.zero_grad()
        leaf = x.clone().requires_grad_()
        (output := run(leaf, mask)).sin().sum().backward()
        found.append([output, leaf.grad, *(p.grad for p in subject.parameters() if p.requires_grad)])
    assert_near(*found)


@each_layer
def test_ties_and_zeros_have_finite_gradients(name, device):
    subject, (x, mask) = fitted(name, device), inputs(name, device, 4)
    x[1], x[2], x[3] = 0, 1, torch.eye(*x.shape[-2:]) if x.ndim > 2 else 1e-30
    assert all(part.isfinite().all() for part in differentiate(subject, x, mask))


@each_layer
@each_half
def test_half_precision(name, dtype, device):
    """Inputs and weights are rounded first, so only a layer that computes in half precision can differ."""
    subject, (x, mask) = fitted(name, device).to(dtype).float(), inputs(name, device)
    x = (100 * x + 200 if name in POOLS else x).to(dtype)
    expected, rounding = differentiate(subject, x.float(), mask), 2 * torch.finfo(dtype).eps
    tolerance = 2 * rounding if LAYERS[name].rounds else 1e-5
    assert_near(differentiate(subject, x.float(), mask, dtype), expected, tolerance)
    for output, *gradients in (differentiate(subject, x, mask, dtype), differentiate(subject.to(dtype), x, mask)):
        assert output.dtype == torch.float32 or name == "Backbone"
        assert_near(output, expected[0], tolerance)
        assert_near(gradients, expected[1:], 2 * rounding)


@each_layer
def test_compiles_whole_with_and_without_autocast(name, device):
    torch.compiler.reset()
    subject, (x, mask) = fitted(name, device), inputs(name, device)
    expected = differentiate(subject, x, mask)
    assert_near(differentiate(torch.compile(subject, fullgraph=True, backend="aot_eager"), x, mask), expected)
    compiled = torch.compile(subject, fullgraph=True, backend="inductor" if name in MAIN_POOLS else "aot_eager")
    assert_near(differentiate(compiled, x, mask, torch.bfloat16), expected, 2e-2 if LAYERS[name].rounds else 1e-4)


@each_layer
def test_state_dict_round_trip(name, device):
    subject, fresh, file = fitted(name, device), Subject(LAYERS[name]).to(device), io.BytesIO()
    torch.save(subject.state_dict(), file)
    file.seek(0)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    x, mask = inputs(name, device)
    assert_near(fresh(x, mask), subject(x, mask), 1e-6)


@each_layer
@pytest.mark.parametrize("assign", [False, True])
def test_built_on_the_meta_device_and_then_loaded(name, assign, device):
    subject, (x, mask) = fitted(name, device), inputs(name, device)
    with torch.device("meta"):
        fresh = Subject(LAYERS[name])
    if not assign:
        for tensor in (*fresh.to_empty(device=device).parameters(), *fresh.buffers()):
            tensor.data.fill_(3)  # Memory that happened to hold the right values would hide a buffer left out.
    fresh.load_state_dict(subject.state_dict(), assign=assign)
    assert_near(fresh(x, mask), subject(x, mask), 1e-6)


@each_layer
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_image_leaves_the_others_alone(name, poison, device):
    subject, x = fitted(name, device), inputs(name, device, 4)[0]
    x[1][(0,) * (x.ndim - 1)] = poison
    for output in (torch.no_grad()(subject)(x), differentiate(subject, x)[0]):
        assert output[1].isnan().all() if name in POOLS else poison == torch.inf or output[1].isnan().any()
        assert_near(output[[0, 2, 3]], torch.cat([subject(x[index, None]) for index in (0, 2, 3)]))
    # A kernel pairs every row with the bad one.
    assert name in ("Chi2Kernel", "LinearKernel") or differentiate(subject, x)[1][[0, 2, 3]].isfinite().all()


@each_layer
def test_an_empty_batch(name, device):
    subject, (x, mask) = fitted(name, device), inputs(name, device, 0)
    output, _, gradients = differentiate(subject, x, mask)
    assert output.shape == torch.no_grad()(subject)(x).shape == (0, *subject(*inputs(name, device)).shape[1:])
    assert not gradients.any()


@each_masked
def test_padded_and_masked_equals_alone(name, device):
    subject, x = fitted(name, device), inputs(name, device)[0]
    margin = (0, 3, 0, 2) if x.ndim == 4 else (0, 0, 0, 3)
    padded, mask = F.pad(x, margin, value=torch.nan), F.pad(full_mask(name, x), margin if x.ndim == 4 else (0, 3))
    output, gradient, gradients = differentiate(subject, padded, mask)
    alone = subject(x)
    assert_near(output[:, : alone.shape[1]], alone)
    assert not output[:, alone.shape[1] :].any()
    assert_near(torch.no_grad()(subject)(padded, mask), output)
    assert torch.equal(gradient, fill_masked(gradient, mask, 0))
    assert_near([gradient, gradients], differentiate(subject, padded.nan_to_num(7), mask)[1:], 1e-6)


@each_masked
def test_an_empty_mask_gives_zeros_and_zero_gradients(name, device):
    x, mask = inputs(name, device)
    subject, mask = fitted(name, device), torch.zeros_like(mask)
    assert not any(part.any() for part in [*differentiate(subject, x, mask), torch.no_grad()(subject)(x, mask)])


@each_masked
def test_fitting_inside_autocast_changes_nothing(name, device):
    plain, (x, mask) = Subject(LAYERS[name]).to(device), inputs(name, device, 12)
    with torch.autocast(device.type, torch.bfloat16):
        inside = ssnet_torch.fit(copy.deepcopy(plain), [x], progress=False)
    assert_near(inside(x, mask), ssnet_torch.fit(plain, [x], progress=False)(x, mask))


@each_pool
@pytest.mark.parametrize("shape", [(1, 3, 4), (3, 1, 2), (130, 3, 4), (2048, 3, 3)], ids=str)
def test_pools_work_as_built_at_any_width(name, shape, device):
    subject, x = Subject(LAYERS[name], shape[0], 130).to(device), torch.randn(1, *shape, device=device)
    x[:, 0].abs_()  # In one channel, codes of both signs would cancel to a vector with no direction.
    output = subject(x.contiguous(memory_format=torch.channels_last))
    assert output.shape == (1, subject.layer.out_features)
    assert_near(output, literal(name, subject, x), 1e-3)


@each_pool
def test_maps_of_different_sizes_share_a_batch(name, device):
    subject, sizes = fitted(name, device), [(37, 53), (64, 40), (1, 1)]
    alone = [torch.randn(1, 6, *size, device=device) for size in sizes]
    x = torch.full((3, 6, 64, 53), torch.nan, device=device)
    x[:1, :, 27:], x[1:2, :, :, 5:45], x[2:, :, 7:8, 9:10] = alone
    assert_near(list(subject(x, x[:, 0].isfinite()).split(1)), [subject(one) for one in alone])


@each_pool
def test_a_pools_output_may_be_changed_in_place(name, device):
    """As EfficientNet's dropout does."""
    subject, x = fitted(name, device), inputs(name, device)[0].requires_grad_()
    (expected,) = torch.autograd.grad((2 * subject(x)).sum(), x)
    assert_near(torch.autograd.grad(subject(x).mul_(2).sum(), x)[0], expected)


@each_pool
def test_pools_name_a_wrong_shape(name):
    subject, x = fitted(name, "cpu"), maps(2)
    for arguments in ([x[:, :5]], [x[0]], [x, x[:, 0]], [x, x[:, 0, :2] > 0]):
        with pytest.raises(ValueError, match=r"(?i)expected"):
            subject(*arguments)


@each_pool
def test_training_on_dead_channels_and_flat_maps_stays_finite(name, device):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 1), torch.nn.ReLU(), Subject(LAYERS[name], 16, 12)).to(device)
    images, alive = torch.randn(4, 3, 3, 3, device=device), torch.ones(4, 16, 1, 1, device=device)
    images[0] = 1
    alive[:, ::2] = alive[1] = 0
    target = torch.randn(4, model[2].layer.out_features, device=device)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for _ in range(200):
        optimizer.zero_grad()
        losses.append((model[2](model[:2](images) * alive) * target).sum())
        losses[-1].backward()
        optimizer.step()
    assert torch.stack(losses).isfinite().all() and losses[-1] < losses[0]


@each_pool
def test_memory_is_linear_in_the_cells(name, device):
    subject, x = Subject(LAYERS[name], 64, 32).to(device), torch.randn(1, 64, 250, 100, device=device)
    if name == "SSNetPool-labels":  # Eq. 25 is dense inside a region, so regions must not grow with the map.
        labels = torch.arange(2000, device=device).view(1, 100, 20)
        subject.call = lambda pool, x, mask: pool(x, mask, labels, torch.rand(1, 2000, device=device))
    assert x.nbytes <= largest_allocation(differentiate, subject, x) <= 4 * x.nbytes


@pytest.mark.parametrize("name", ["FisherPool", "VLADPool"])
def test_no_code_is_formed_for_each_cell(name, device):
    subject, x = Subject(LAYERS[name]), torch.randn(1, 256, 64, 64, device=device)
    subject.layer = getattr(nn, name)(256, 256, 1024).to(device)
    assert largest_allocation(differentiate, subject, x) <= 2 * 4 * 64 * 64 * 1024


def test_the_match_kernel_forms_no_pairs_of_pyramids(device):
    subject, x = Subject(LAYERS["SpatialPyramidMatchKernel"]), torch.rand(512, 512, 1, 1, device=device)
    subject.layer = nn.SpatialPyramidMatchKernel(512, num_prototypes=512).to(device)
    assert largest_allocation(differentiate, subject, x) <= 2 * 4 * 512 * 10_752
