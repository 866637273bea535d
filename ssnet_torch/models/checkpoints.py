"""Save and load models. A checkpoint holds all that is needed to build its model again, offline."""

import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ssnet_torch.models.architectures import network_from
from ssnet_torch.models.migrations import from_format_1
from ssnet_torch.models.model import Model
from ssnet_torch.models.registry import create_model, plain_settings
from ssnet_torch.models.replace import PooledClassifier, replace_head
from ssnet_torch.runtime.files import atomic_path
from ssnet_torch.runtime.modes import uncompiled

FORMAT_VERSION = 2
RECORD = "ssnet_torch"
# Lightning's checkpoints name the weights so, after ClassifierModule.model; save() does the same.
_PREFIX = "model."
# Lightning reads no checkpoint that does not say which version's layout it has.
_LIGHTNING = {"pytorch-lightning_version": "2.6.0"}
_OTHER_FORMATS = {".safetensors", ".onnx", ".pt2", ".npy", ".npz", ".h5", ".pkl", ".joblib", ".json", ".yaml", ".csv"}
_PREPROCESSING = ("mean", "std", "input_size", "interpolation", "crop_pct", "crop_mode")


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model from ``create_model`` or ``replace_head``, with its ``classes``. The file is replaced atomically.

    Example:
        >>> import tempfile
        >>> path = Path(tempfile.mkdtemp(), "model.ckpt")
        >>> save(create_model("gap", "resnet18", num_classes=2, pretrained=False), path)
        >>> load(path).classes
        ['0', '1']
    """
    model = uncompiled(model)
    if not isinstance(model, Model):
        raise ValueError(f"save takes a model from create_model or replace_head, got {type(model).__name__}.")
    if Path(path).suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"save writes a torch checkpoint, which {path} would misname: end it in .ckpt.")
    checkpoint = {RECORD: record_of(model), "state_dict": model.state_dict(prefix=_PREFIX)} | _LIGHTNING
    with atomic_path(path) as partial:
        torch.save(checkpoint, partial)


def load(path: str | os.PathLike[str], backbone: nn.Module | None = None, pool: nn.Module | None = None) -> Model:
    """Read what :func:`save` or ``ssnet fit`` wrote, offline and without running code from the file.

    Args:
        path: The checkpoint.
        backbone: The network again, if the model was built on one that cannot be made from a name and arguments.
        pool: The pool again, if ``replace_head`` was given one as a module.

    Returns:
        The model, on the CPU and in eval mode, with its ``classes``.

    Example:
        >>> import tempfile
        >>> path = Path(tempfile.mkdtemp(), "model.ckpt")
        >>> save(create_model("gap", "resnet18", num_classes=2, pretrained=False), path)
        >>> load(path)([torch.rand(3, 40, 60)]).shape
        torch.Size([1, 2])
    """
    checkpoint = read_checkpoint(path)
    model = rebuild(record_in(checkpoint, str(path), backbone), backbone, pool)
    state = {key.removeprefix(_PREFIX): value for key, value in checkpoint["state_dict"].items()}
    if any(value.dtype == torch.float64 for value in state.values() if value.ndim > 1):
        model.double()
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"The weights in {path} do not fit the model: {str(error)[:400]}") from error
    model.drop_stale_novelty()
    return model.eval()


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The contents of a checkpoint, once it is sure that this version can use them."""
    if not Path(path).is_file():
        best = Path(path, "best.ckpt")
        raise FileNotFoundError(f"No such checkpoint: {path}" + (f". Did you mean {best}?" if best.is_file() else ""))
    try:
        # torch.load does not check the archive's checksums.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can fail in the zip reader, the unpickler or anything that they call.
        raise ValueError(f"{path} is damaged, or is not a checkpoint ({type(error).__name__}).") from error
    _check_format(checkpoint, str(path))
    return checkpoint


def record_in(checkpoint: Any, name: str = "The checkpoint", backbone: nn.Module | None = None) -> dict[str, Any]:
    """What :func:`record_of` put in a checkpoint, which is first brought up to date in place.

    ``backbone`` is the model's network, if that cannot be made from its name.
    """
    _check_format(checkpoint, name)
    record = checkpoint[RECORD]
    if record["format_version"] == 1:
        from_format_1(record, checkpoint["state_dict"], lambda: _network(record["blueprint"], backbone))
        record["format_version"] = 2
    return record


def _check_format(checkpoint: Any, name: str) -> None:
    if not isinstance(checkpoint, dict) or RECORD not in checkpoint:
        raise ValueError(f"{name} was not written by ssnet_torch.save or ssnet fit.")
    if (version := checkpoint[RECORD]["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"{name} has format version {version}, and this ssnet_torch reads up to {FORMAT_VERSION}: upgrade it."
        )


def check_same_model(record: dict[str, Any], model: Model) -> None:
    """Refuse to give a model the weights of one with other settings, even where their shapes agree."""
    if record["blueprint"] is None:
        raise ValueError("The checkpoint holds a module of your own, and not this model.")
    saved, own = (
        {**part.get("settings", {}), **part, "settings": None} for part in (record["blueprint"], model.blueprint)
    )
    if changed := [f"{key} is {own.get(key)!r}, not {saved[key]!r}" for key in saved if saved[key] != own.get(key)]:
        raise ValueError(f"The model differs from the checkpoint's: {'; '.join(changed)}. Use its run's settings.")


def record_of(model: nn.Module) -> dict[str, Any]:
    """All that a checkpoint holds besides the weights, as plain values."""
    record = {"format_version": FORMAT_VERSION, "blueprint": getattr(model, "blueprint", None)}
    if isinstance(model, Model):
        if len(model.classes) != model.num_classes:
            raise ValueError(f"The model has {model.num_classes} classes, but {len(model.classes)} names for them.")
        record |= {"classes": [str(name) for name in model.classes], "multilabel": bool(model.multilabel)}
        record["intensity_range"] = model.intensity_range
    if isinstance(model, PooledClassifier):
        record["preprocessing"] = {key: value for key, value in model.pretrained_cfg.items() if key in _PREPROCESSING}
    return plain_settings(record)


def rebuild(record: dict[str, Any], backbone: nn.Module | None = None, pool: nn.Module | None = None) -> Model:
    """The model that a record describes, without its weights."""
    blueprint = record["blueprint"]
    if blueprint is None:
        raise ValueError("This checkpoint holds a module of your own: use ClassifierModule.load_from_checkpoint.")
    settings, layer = blueprint.get("settings", {}), blueprint.get("pool") or pool
    model: Model
    if "recipe" in blueprint:
        network = _network(blueprint, backbone) if "backbone" in blueprint else None
        model = create_model(blueprint["recipe"], network, blueprint["num_classes"], pretrained=False, **settings)
    elif layer is None:
        raise ValueError("This model was built with a pool given as a module: pass it again, as load(path, pool=...).")
    else:
        stride = blueprint.get("last_stride")
        model = replace_head(
            _network(blueprint, backbone), layer, blueprint["num_classes"], last_stride=stride, **settings
        )
    if backbone is None and "backbone" in blueprint:
        model.blueprint.pop("backbone_arguments", None)
        model.blueprint |= {key: value for key, value in blueprint.items() if key.startswith("backbone")}
    apply_record(record, model)
    return model


def apply_record(record: dict[str, Any], model: Model) -> None:
    """Give a model all that a checkpoint says of it besides its settings and weights."""
    model.classes, model.multilabel = record["classes"], record["multilabel"]
    model.intensity_range = record["intensity_range"]
    if isinstance(model, PooledClassifier):
        saved = record["preprocessing"]
        model.pretrained_cfg.update({key: tuple(v) if isinstance(v, list) else v for key, v in saved.items()})


def _network(blueprint: dict[str, Any], given: nn.Module | None) -> nn.Module:
    return network_from(blueprint) if given is None else given
