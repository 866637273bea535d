"""Fit a model to a set of images without gradient steps, and run it over another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.data.cache import cached_features
from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.loading import image_loader, own_share
from ssnet_torch.models.fitting.driver import fit_head, fit_stages
from ssnet_torch.models.fitting.sampling import sample_positions
from ssnet_torch.models.heads.svm import check_size
from ssnet_torch.models.inputs import prepare
from ssnet_torch.models.model import ImageModel
from ssnet_torch.models.registry import create_model
from ssnet_torch.runtime.devices import to_device_of, usable_device
from ssnet_torch.runtime.modes import evaluating, seeded
from ssnet_torch.runtime.progress import show_progress

# A stage's sample of rows is no better for coming from more images, and each stage costs a pass over them.
STAGE_IMAGES = 1000


def fit_to_images(
    model: nn.Module,
    images: ImageSet,
    *,
    batch_size: int = 16,
    num_workers: int | None = None,
    cache: str | bool = True,
    seed: int = 0,
    progress: bool = True,
) -> tuple[Tensor, Tensor] | None:
    """:func:`ssnet_torch.fit` through the feature cache. In a distributed run, every rank passes the whole set.

    Returns:
        If a head was solved, cross-validated logits of training images, and their labels.
    """
    if any(getattr(part, "solver", None) == "svm" for part in model.modules()):
        check_size(len(images))
    few = images.subset(sample_positions(len(images), STAGE_IMAGES, seed))
    sample, everything = (image_loader(own_share(part), batch_size, num_workers) for part in (few, images))
    with cached_features(model, cache):
        fit_stages(model, sample, seed=seed, progress=progress)
        return None if images.labels is None else fit_head(model, everything, progress=progress)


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
    """A new model with the images' classes, if they have any, fitted by :func:`fit_to_images` with ``options``."""
    with seeded(seed):
        model = create_model(recipe, backbone, len(images.classes), pretrained, **settings)
    model.classes, model.multilabel = images.classes, images.multilabel
    fit_to_images(model.to(usable_device(device)), images, seed=seed, **options)
    return model


def outputs_for(
    model: nn.Module,
    images: ImageSet,
    function: Callable[[Any], Tensor] | None = None,
    *,
    batch_size: int = 16,
    cache: str | bool = True,
    progress: bool = True,
) -> Tensor:
    """A model's ``(n, K)`` logits or ``(n, F)`` descriptors for a set of images, on the CPU.

    Args:
        model: It runs where its weights are, in eval mode. Unless it is a recipe's, the images are resized and
            normalised for it by its ``pretrained_cfg``.
        images: The n images. Their labels are not used.
        function: What to call on the model's input, such as ``model.describe``. By default the model itself.
        cache: Where a recipe's backbone maps are kept: a folder, True for the usual one, or False for nowhere.

    Example:
        >>> model = create_model("gap", "resnet18", num_classes=5, pretrained=False, scales=[32])
        >>> images = ImageSet.from_paths(torch.rand(3, 3, 40, 60))
        >>> outputs_for(model, images, cache=False).shape, outputs_for(model, images, model.describe, cache=False).shape
        (torch.Size([3, 5]), torch.Size([3, 512]))
    """
    if not isinstance(images, ImageSet) or not len(images):
        raise ValueError("Expected an ImageSet with at least one image: make one with ImageSet.from_paths.")
    run = function or model
    with evaluating(model), cached_features(model, cache):
        batches = show_progress(image_loader(images, batch_size), "Reading images", progress)
        return torch.cat([run(prepare(model, to_device_of(model, batch))).cpu() for batch, _ in batches])
