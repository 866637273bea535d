"""Fit a model to a set of images without gradient steps, and run it over another."""

from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.data.cache import cached_features
from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.loading import at_most, image_loader, own_share
from ssnet_torch.models.fitting import fit_head, fit_stages
from ssnet_torch.models.inputs import prepare
from ssnet_torch.models.model import ImageModel
from ssnet_torch.models.registry import create_model
from ssnet_torch.models.running import evaluating, show_progress, to_device_of
from ssnet_torch.models.svm import check_size
from ssnet_torch.training.devices import default_device, usable_device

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
    sample, everything = (
        image_loader(own_share(part), batch_size, num_workers) for part in (at_most(images, STAGE_IMAGES, seed), images)
    )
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
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = create_model(recipe, backbone, len(images.classes), pretrained, **settings)
    model.classes, model.multilabel = images.classes, images.multilabel
    fit_to_images(model.to(usable_device(device or default_device())), images, seed=seed, **options)
    return model


def outputs_for(
    model: nn.Module, images: ImageSet, *, batch_size: int = 16, cache: str | bool = True, progress: bool = True
) -> Tensor:
    """A model's outputs for a set of images, on the CPU."""
    with evaluating(model), cached_features(model, cache):
        batches = show_progress(image_loader(images, batch_size), "Testing", progress)
        return torch.cat([model(prepare(model, to_device_of(model, batch))).cpu() for batch, _ in batches])
