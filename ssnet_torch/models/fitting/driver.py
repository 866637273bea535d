"""The one driver that fits a module's stages and solves its head, wherever that is asked for."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from ssnet_torch.data.cache import cached_features
from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.loading import own_share
from ssnet_torch.models.fitting.head import find_head, fit_head
from ssnet_torch.models.fitting.interception import inputs_of
from ssnet_torch.models.fitting.replay import Replay
from ssnet_torch.models.fitting.stages import fit_stages, pending_stages
from ssnet_torch.models.heads.solve import Solved
from ssnet_torch.models.heads.svm import check_size
from ssnet_torch.models.inference import batches_for
from ssnet_torch.models.labels import are_named, class_names
from ssnet_torch.models.model import ImageModel, Model
from ssnet_torch.models.registry import create_model
from ssnet_torch.nn.parts import Branches
from ssnet_torch.runtime.devices import device_of, usable_device
from ssnet_torch.runtime.modes import evaluating, seeded, uncompiled
from ssnet_torch.runtime.progress import show_progress

M = TypeVar("M", bound=nn.Module)

# A stage's sample of rows is no better for coming from more images.
STAGE_IMAGES = 1000
# The most bytes of images and local features that are kept between passes. A GPU keeps half as many.
_ROOM = 3e9


def fit(module: M, batches: Iterable[Any], *, seed: int = 0, refit: bool = False, progress: bool = True) -> M:
    """Fit every stage of a module that learns from data, in order and in eval mode; with labels, solve its head too.

    The head is the linear layer (or SVM) that gives the module's output. Its regularisation is chosen by
    cross-validation, and it is scaled so that its outputs are sound logits. A model from ``create_model`` or
    ``replace_head`` also learns the weights of its descriptor's parts, and takes the names in a loader's
    ``dataset.classes``. In a distributed run every rank calls this with its own share of the batches, and all end with
    the same values.

    Args:
        module: A model from ``create_model`` or ``replace_head``, a pool, or any module that holds our stages.
        batches: Inputs or ``(inputs, labels)``, which may be read several times; or an ``ImageSet``. Labels are
            ``(B,)`` class indices, or ``(B, K)`` zeros and ones for multi-label data. A pool also takes
            ``(maps, mask)``.
        seed: Decides which rows are sampled and where the codebooks start.
        refit: Whether to fit again the stages that are already fitted, or trained.
        progress: Whether to show progress bars.

    Returns:
        The module, in the mode that it was in.

    Example:
        >>> from ssnet_torch.nn import PCA
        >>> fit(PCA(8, 2), [torch.randn(4, 10, 8)], progress=False).is_fitted
        True
    """
    solve(module, batches, seed=seed, refit=refit, progress=progress)
    return module


def solve(
    module: nn.Module,
    data: ImageSet | Iterable[Any],
    *,
    batch_size: int | None = None,
    num_workers: int | None = None,
    cache: str | bool = False,
    seed: int = 0,
    refit: bool = False,
    keep_trained_head: bool = False,
    on_outputs: Callable[[Tensor], None] | None = None,
    progress: bool = True,
) -> Solved | None:
    """:func:`fit`, with the head's cross-validated results. Of an ``ImageSet``, every rank passes the whole.

    The head may shrink, so this comes before DDP wraps the module. With ``keep_trained_head``, a model whose head was
    solved or trained before is left as it is. ``on_outputs`` gets the fitted module's outputs for each batch of the
    stages' sample, at no further pass through a frozen backbone.
    """
    module = uncompiled(module)
    _check(module, data)
    model = next((part for part in module.modules() if isinstance(part, Model)), None)
    pending = pending_stages(module, refit)
    was_trained = model is not None and getattr(model.head, "is_trained", False)
    source = data if isinstance(data, ImageSet) else getattr(data, "dataset", None)
    while isinstance(source, Subset):
        source = source.dataset
    # A set is read on the model's scale unless it was given one, but a loader always reads on its set's.
    if (
        model
        and isinstance(source, ImageSet)
        and (not model.intensity_range or source.scale_given or source is not data)
    ):
        model.intensity_range = source.intensity_range or model.intensity_range
    if keep_trained_head and was_trained:
        return None

    front = _frozen_front(model, pending)
    room = (_ROOM if device_of(module).type == "cpu" else _ROOM / 2) if front and pending else 0
    if isinstance(data, ImageSet):
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(seed))
        sample, rest = order[:STAGE_IMAGES].sort().values, order[STAGE_IMAGES:].sort().values
        positions, own = torch.cat([sample, rest]), own_share(data.subset(sample))
        loading = (batch_size, num_workers)
        batches = batches_for(module, own, *loading)
        size = batches.loader.batch_size or 1
        first = Replay(
            batches, front, room, lambda n: batches_for(module, own.subset(range(n * size, len(own))), *loading)
        )
        passes: list[Any] = [first]
        if len(rest):
            passes.append(batches_for(module, own_share(data.subset(rest)), *loading))
    else:
        positions, passes = None, [first := Replay(data, front, room)]

    with evaluating(module), cached_features(module, cache), first.replaying():
        labelled = not isinstance(data, ImageSet) or data.labels is not None
        head = find_head(module, first) if labelled and model is module else None
        if model and (head or refit) and isinstance(model.last_stage, Branches):
            model.weigh_parts(model.last_stage.prior)
        fit_stages(module, first, pending, seed=seed, progress=progress)
        head = head or (find_head(module, first) if labelled else None)
        groups = data.copies()[positions] if head and isinstance(data, ImageSet) else None
        solved = head and fit_head(module, model, head, passes, groups=groups, progress=progress)
        if on_outputs:
            for batch in show_progress(first, "Describing images", progress):
                on_outputs(module(*inputs_of(module, batch)))
    # Inside an autocast block, the half-precision copies of the weights from before would otherwise stay in use.
    torch.clear_autocast_cache()
    if not solved:
        return None
    if model and head is model.head:
        model.multilabel = solved.labels.ndim == 2
        # Names given to a new model outrank mere numbers. Those of an earlier fit do not.
        names = class_names(source, solved.labels)
        if 0 < len(names) <= model.num_classes and (was_trained or are_named(names)):
            model.classes = names + [f"unused {k}" for k in range(len(names), model.num_classes)]
    return solved if positions is None else _in_order(solved, positions)


def solved_model(
    recipe: str,
    backbone: str | nn.Module | None,
    images: ImageSet,
    *,
    pretrained: bool,
    settings: dict[str, Any],
    device: str | torch.device | None = None,
    seed: int = 0,
    **options: Any,
) -> ImageModel:
    """A new model with the images' classes, if they have any, fitted by :func:`solve` with ``options``."""
    with seeded(seed):
        model = create_model(recipe, backbone, len(images.classes), pretrained, **settings)
    solve(model.to(usable_device(device)), images, seed=seed, **options)
    return model


def _check(module: nn.Module, data: Any) -> None:
    if isinstance(data, Iterator):
        raise ValueError("fit reads the batches several times: pass a DataLoader or a list, not a generator.")
    # Of a lone (inputs, labels), the labels would pass for a second batch.
    if isinstance(data, Tensor) or (isinstance(data, list | tuple) and data and getattr(data[-1], "ndim", None) == 1):
        raise ValueError(
            "fit takes batches, not one tensor or batch: pass [inputs], [(inputs, labels)] or a DataLoader."
        )
    if any(parameter.is_mps for parameter in module.parameters()):
        raise ValueError("Fitting needs float64, which MPS lacks: fit on the CPU, in Lightning with accelerator='cpu'.")
    if isinstance(data, ImageSet) and any(getattr(part, "solver", None) == "svm" for part in module.modules()):
        check_size(len(data))


def _frozen_front(model: Model | None, pending: list[Any]) -> nn.Module | None:
    """The first stage, which does most of the work, if fitting leaves it as it is."""
    if model is None:
        return None
    front: Any = model.stages[0] if isinstance(model, ImageModel) else model.backbone
    return front if set(pending).isdisjoint(front.modules()) else None


def _in_order(solved: Solved, positions: Tensor) -> Solved:
    """The results with ``rows`` as positions in the set, in rising order."""
    solved.rows, order = positions[solved.rows].sort()
    solved.logits, solved.labels = solved.logits[order], solved.labels[order]
    solved.probe = solved.probe and _in_order(solved.probe, positions)
    return solved
