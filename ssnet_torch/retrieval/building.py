"""Make an index, or add to the one that is there."""

import copy
import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.images import none_readable
from ssnet_torch.models.checkpoints import rebuild, record_of
from ssnet_torch.models.model import Model
from ssnet_torch.models.registry import DEFAULT_RECIPE, plain_settings, warn_of_unused_backbone
from ssnet_torch.nn.fittable import Fittable
from ssnet_torch.retrieval.compact import ENOUGH
from ssnet_torch.retrieval.describer import DIMS, SAMPLE_IMAGES, WHITEN, Describer
from ssnet_torch.retrieval.image_files import Paths, list_files, stamp
from ssnet_torch.retrieval.index import Changes, Index, open_index
from ssnet_torch.retrieval.model_files import create, fitted_to, writing
from ssnet_torch.retrieval.recipe_defaults import search_model
from ssnet_torch.runtime.devices import autocast, usable_device
from ssnet_torch.runtime.modes import seeded

logger = logging.getLogger(__name__)


def index_images(
    paths: Paths,
    folder: str | os.PathLike[str],
    recipe: str | nn.Module | None = None,
    backbone: str | nn.Module | None = None,
    *,
    settings: dict[str, Any] | None = None,
    pretrained: bool = True,
    dims: int | None = None,
    whiten: float | None = None,
    seed: int = 0,
    cache: str | bool = False,
    device: str | None = None,
    precision: str = "32-true",
    batch_size: int | None = None,
    progress: bool = True,
    pool: nn.Module | None = None,
) -> tuple[Index, Changes]:
    """Add images to the index in a folder, first making it if there is none. No labels are needed.

    A new index fits what its model has yet to learn to a sample of these images. An index that exists keeps its model:
    the arguments that describe one may be left out, and are refused if they describe another.

    Args:
        paths: Images, and folders to search at any depth. Unreadable ones are reported in the ``Changes``.
        folder: The index.
        recipe: A name, ``"salient"`` by default; or a model from ``load``, ``create_model`` or ``replace_head``.
        backbone, settings, pretrained: See :func:`ssnet_torch.create_model`.
        pool: An index stores no code. So if its model was built on a pool or network of your own, pass that module
            as ``pool`` or ``backbone``, both here and to :func:`open_index`.
        dims: The most values in a descriptor, 512 by default; 0 keeps the model's own descriptor as it is.
        whiten: How far to even out the leading components' variances, from 0, the default, to 1.
        cache: Where to keep the sample's backbone maps for other runs: a folder, or True for the usual one.
        device, precision, batch_size, progress: See :class:`Index`.

    Example:
        >>> import tempfile
        >>> from ssnet_torch.data import sample_folder
        >>> cats = sample_folder() / "cat"
        >>> index, changes = index_images(cats, tempfile.mkdtemp(), "bow", settings={"num_codewords": 8})
        >>> changes.added, index.search([cats / "03.png"], top=1)[0][0].path.name
        (12, '03.png')
    """
    folder, (files, folders), settings = Path(folder).expanduser().resolve(), list_files(paths), settings or {}
    network = backbone if isinstance(backbone, nn.Module) else None
    if isinstance(recipe, nn.Module) and (settings or isinstance(backbone, str) or not isinstance(recipe, Model)):
        raise ValueError("Give a recipe, with any backbone and settings, or else a model or checkpoint of ours alone.")
    if isinstance(recipe, Model):
        _check_reopens(recipe, network, pool)
    place = usable_device(device)
    options: dict[str, Any] = {"batch_size": batch_size, "progress": progress}
    with writing(folder):
        if size := fitted_to(folder):
            index = open_index(folder, network, pool, device=place, precision=precision, **options)
            named = {"recipe": recipe, "backbone": backbone, "dims": dims, "whiten": whiten}
            asked = {key: value for key, value in named.items() if not isinstance(value, nn.Module | None)}
            _check_same(index.describer, asked | plain_settings(settings), recipe)
            changes = index.update(files, folders)
            if changes.added and _outgrown(index, size):
                logger.warning("%s was fitted to just %d image(s): a new index of all would rank better.", folder, size)
            return index, changes
        with seeded(seed):
            if isinstance(recipe, Model):
                model = _as_it_stands(recipe)
            else:
                name = str(recipe or DEFAULT_RECIPE)
                warn_of_unused_backbone(name, backbone)
                model = search_model(name, copy.deepcopy(backbone), pretrained, **settings)
        describer = Describer(model, DIMS if dims is None else dims, WHITEN if whiten is None else whiten)
        sample = _readable_sample(files, seed)
        if model.intensity_range is None and sample.intensity_range is not None:
            # The brightest of the deep images may lie outside the sample.
            model.intensity_range = ImageSet.from_paths(files).intensity_range
        stamps = [stamp(file) for file in sample.items]
        with autocast(place, precision):
            descriptors = describer.to(place).fit(sample, cache=cache, seed=seed, **options)
        index = Index(describer.eval(), create(folder, describer, len(sample)), place, precision, **options)
        index.store.append(sample.items, stamps, descriptors)
        changes = index.update(files, folders)
        return index, Changes(len(sample) + changes.added, failures=changes.failures)


def _check_reopens(model: Model, network: nn.Module | None, pool: nn.Module | None) -> None:
    """Find out before the work whether the index could build its model again."""
    try:
        with seeded(0):
            rebuild(record_of(model), copy.deepcopy(network), copy.deepcopy(pool)).load_state_dict(model.state_dict())
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            "An index of this model could not be opened again. If it has a pool or network of your own, pass that "
            "module as pool= or backbone=, both to index_images and to open_index."
        ) from error


def _outgrown(index: Index, sample_size: int) -> bool:
    """Whether anything was fitted to a small sample, which the index now far exceeds."""
    fitted = any(isinstance(part, Fittable) and part.is_fitted for part in index.describer.modules())
    return fitted and sample_size < ENOUGH and len(index) >= min(2 * ENOUGH, 10 * sample_size)


def _as_it_stands(model: Model) -> Model:
    """A copy in which the stages that work unfitted are kept from fitting, since they may have been trained."""
    model = copy.deepcopy(model)
    for part in model.modules():
        if isinstance(part, Fittable) and part.random_start:
            part.mark_fitted()
    return model


def _readable_sample(files: list[Path], seed: int) -> ImageSet:
    """The readable images of the first random draw that is at least half readable, or else of the best one."""
    best = ImageSet.from_paths([])
    for rows in torch.randperm(len(files), generator=torch.Generator().manual_seed(seed)).split(SAMPLE_IMAGES):
        draw = ImageSet.from_paths([files[row] for row in sorted(rows.tolist())])
        causes = draw.unreadable()
        best = max(best, draw.subset(row for row in range(len(draw)) if row not in causes), key=len)
        if len(best) >= SAMPLE_IMAGES // 2:
            break
    if not len(best):
        raise none_readable(f"{draw.names[row]}: {cause}" for row, cause in causes.items())
    return best


def _check_same(describer: Describer, asked: dict[str, Any], model: Any) -> None:
    """Descriptors from two models cannot be compared, and ignoring a request for another would mislead."""
    blueprint = describer.model.blueprint
    own = blueprint | blueprint.get("settings", {}) | {"dims": describer.dims, "whiten": describer.whiten}
    if "backbone" not in own:
        asked.pop("backbone", None)
    differences = [f"its {key} is {own.get(key)!r}, not {asked[key]!r}" for key in asked if own.get(key) != asked[key]]
    if isinstance(model, Model) and not _same_model(_as_it_stands(model), describer.model):
        differences.append("its model is not the one given")
    if differences:
        raise ValueError(f"The index exists, and {'; '.join(differences)}. Leave that out, or name a new folder.")


def _same_model(given: Model, stored: Model) -> bool:
    """Whether they agree, but for the stages that the index had to fit."""
    unfitted = tuple(f"{n}." for n, part in given.named_modules() if isinstance(part, Fittable) and not part.is_fitted)
    state = stored.state_dict()
    return given.blueprint == stored.blueprint and all(
        key.startswith(unfitted) or value.cpu().equal(state[key].cpu()) for key, value in given.state_dict().items()
    )
