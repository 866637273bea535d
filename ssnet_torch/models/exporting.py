"""Write a model as one ONNX file that needs nothing but ONNX Runtime."""

import contextlib
import copy
import io
import json
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssnet_torch.models.heads.layers import KernelHead
from ssnet_torch.models.inputs import expected_input, prepare
from ssnet_torch.models.labels import probabilities
from ssnet_torch.models.model import ImageModel, Model
from ssnet_torch.nn import GeneralizedMaxPool, LayerFeatures, SecondOrder, SpatialPyramidMatchKernel, Superpixels
from ssnet_torch.nn.regions.stages import PoolRegions
from ssnet_torch.runtime.files import atomic_path
from ssnet_torch.runtime.modes import evaluating, uncompiled

# The first version whose Resize can antialias.
_OPSET = 18
_TOLERANCE = 2e-3
_OTHER_RECIPE = "use the recipe salient, probe, gap or gap_matched"
_OTHER_POOL = "use the recipe salient, or the pool salient, second_order, gem, fisher, vlad or spatial_pyramid"


def export(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model from ``create_model`` or ``replace_head`` as ONNX, once ONNX Runtime has given the same results.

    The file's input ``images`` is uint8 ``(B, H, W, 3)`` RGB of any size, which it resizes and normalises itself. Its
    output is ``(B, K)`` probabilities, or descriptors if the model has no classes. The metadata ``classes`` is a JSON
    list of the names. It needs the extra ``ssnet-torch[onnx]``.

    Example:
        >>> import tempfile, onnxruntime
        >>> from ssnet_torch import create_model
        >>> path = os.path.join(tempfile.mkdtemp(), "model.onnx")
        >>> export(create_model("probe", nn.Conv2d(3, 8, 16, stride=16)), path)
        >>> images = torch.zeros(1, 30, 40, 3, dtype=torch.uint8).numpy()
        >>> onnxruntime.InferenceSession(path).run(None, {"images": images})[0].shape
        (1, 8)
    """
    model = uncompiled(model)
    if not isinstance(model, Model):
        raise ValueError(f"export takes a model from create_model or replace_head, got {type(model).__name__}.")
    _check_stages(model)
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ValueError(f"Exporting needs {error.name}: pip install onnx onnxscript onnxruntime.") from error
    model = copy.deepcopy(model).to("cpu", torch.float32).eval()
    samples = [_sample(1, 61, 83), _sample(3, 500, 333)]
    with evaluating(model):
        expected = [_finish(model, model(prepare(model, images.permute(0, 3, 1, 2)))) for images in samples]
        program = _translate(_Standalone(model))
    program.model.metadata_props.update(classes=json.dumps(model.classes), multilabel=json.dumps(model.multilabel))
    with atomic_path(path) as partial:
        program.save(partial, external_data=False)
        session = onnxruntime.InferenceSession(partial)
        for images, wanted in zip(samples, expected, strict=True):
            gap = float((torch.from_numpy(session.run(None, {"images": images.numpy()})[0]) - wanted).abs().max())
            if not gap <= _TOLERANCE:
                raise ValueError(f"The ONNX file's results differ from the model's by {gap:.3g}, so it was not kept.")


def _check_stages(model: Model) -> None:
    if isinstance(model, ImageModel):
        first = model.stages[0]
        if not isinstance(first, LayerFeatures) or first.max_side:
            inner = first.superpixels if hasattr(first, "superpixels") else first
            raise ValueError(f"The stage {type(inner).__name__} cannot be exported to ONNX: {_OTHER_RECIPE}.")
    for part in model.modules():
        if isinstance(part, Superpixels | PoolRegions | GeneralizedMaxPool | SpatialPyramidMatchKernel | KernelHead):
            raise ValueError(f"The stage {type(part).__name__} cannot be exported to ONNX: {_OTHER_POOL}.")
        if isinstance(part, SecondOrder) and (part.mode != "sqrt" or not part.iterations):
            raise ValueError("The stage SecondOrder can be exported only with mode='sqrt' and a number of iterations.")
    if model.num_classes and not model.head.is_trained:
        raise ValueError("The model's head is not fitted: call ssnet_torch.fit(model, loader) with labels first.")


class _Standalone(nn.Module):
    """A model from uint8 ``(B, H, W, 3)`` images to probabilities."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        if isinstance(model, ImageModel):
            extractor: Any = model.stages[0]
            self.sizes = [(int(side), int(side)) for side in extractor.scales]
        else:
            self.sizes = [tuple(expected_input(model)["input_size"][-2:])]
        if len(self.sizes) == 1:
            _fix_positions(model.backbone, self.sizes[0])

    def forward(self, images: Tensor) -> Tensor:
        return _finish(self.model, self.model(prepare(self.model, images.permute(0, 3, 1, 2))))


def _finish(model: Model, outputs: Tensor) -> Tensor:
    return probabilities(outputs, model.multilabel).float() if model.num_classes else outputs


def _fix_positions(backbone: Any, size: tuple[int, ...]) -> None:
    """Resample a transformer's position embedding now, since ONNX's bicubic filter is not torch's."""
    if getattr(backbone.net, "dynamic_img_size", False) and hasattr(backbone.net, "set_input_size"):
        backbone.net.set_input_size(tuple(max(1, round(side / backbone.multiple)) * backbone.multiple for side in size))


def _translate(module: nn.Module) -> Any:
    from onnxscript import opset18 as op

    def resize(x: Any, size: Any, align_corners: bool, scales_h: Any = None, scales_w: Any = None) -> Any:
        sizes: Any = op.Constant(value_ints=size)
        return op.Resize(x, None, None, sizes, mode="linear", antialias=1, exclude_outside=1, axes=[2, 3])

    free = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
    try:
        with _silently():
            return torch.onnx.export(
                module.eval(),
                (_sample(2, 301, 317),),
                input_names=["images"],
                output_names=["probabilities" if module.model.num_classes else "descriptors"],  # type: ignore[union-attr]
                dynamic_shapes=[free],
                opset_version=_OPSET,
                custom_translation_table={torch.ops.aten._upsample_bilinear2d_aa.default: resize},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise ValueError(f"The backbone or the pool cannot be exported to ONNX ({cause}): choose another.") from error


@contextlib.contextmanager
def _silently() -> Iterator[None]:
    """The exporter prints whole graphs when it fails, and warns of its own internals when it does not."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        level = (logger := logging.getLogger("torch.onnx")).level
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)


def _sample(count: int, height: int, width: int) -> Tensor:
    """Blotches under fine noise, which shows up any difference in resizing."""
    generator = torch.Generator().manual_seed(0)
    blotches = F.interpolate(torch.rand(count, 3, 7, 7, generator=generator), (height, width), mode="bilinear")
    pixels = 200 * blotches + 55 * torch.rand(blotches.shape, generator=generator)
    return pixels.to(torch.uint8).permute(0, 2, 3, 1).contiguous()
