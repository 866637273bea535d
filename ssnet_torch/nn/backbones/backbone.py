"""Any timm, torchvision, transformers or home-made network, as a source of feature maps."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssnet_torch.nn.backbones.preprocessing import input_channels, input_config, normalize
from ssnet_torch.nn.backbones.readers import Reading, body_of, family, reader_for


class Backbone(nn.Module):
    """Map normalised ``(B, in_channels, H, W)`` images to a list of ``(B, C, h, w)`` maps, one for each of ``layers``.

    It shares its weights with ``net``. Of a library's classifier, it leaves out those that the maps do not depend on,
    such as the head's. Any other module is kept whole.

    Args:
        net: A timm, torchvision or transformers model, or any module that returns a map or a list of maps. Its
            ``pretrained_cfg`` or image processor gives the ``mean``, ``std`` and ``input_size``; ImageNet's otherwise.
        layers: Stages (for a transformer, blocks), counted from 0 or back from -1.
        grid: If given, a map with at least twice this many cells a side is averaged down towards it.
        attention: Whether :meth:`read` also gives the class token's attention, where there is one.

    Attributes:
        channels: C for each layer.
        has_token: Whether the network has a class token.
        usual_size: The side of the square images that the network was made for.
        fixed_size: Whether it takes no other size.

    Example:
        >>> Backbone(nn.Conv2d(3, 8, 16, stride=16)).channels
        [8]
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, net: nn.Module, layers: Sequence[int] = (-1,), grid: int | None = None, *, attention: bool = False
    ) -> None:
        super().__init__()
        config = self.config = input_config(net)
        net = body_of(net)
        self.layers, self.grid, self.attention = tuple(layers), grid, attention
        self.family, self.reader = family(net), reader_for(net)
        own_size = getattr(net, "image_size", None) or getattr(getattr(net, "patch_embed", None), "img_size", None)
        own_size = own_size or getattr(net, "_model_args", {}).get("img_size") or config["input_size"]
        self.usual_shape: tuple[int, ...] = (own_size,) * 2 if isinstance(own_size, int) else tuple(own_size[-2:])
        self.usual_size = self.usual_shape[-1]
        fixed = config.get("fixed_input_size", hasattr(net, "class_token"))
        self.fixed_size: bool = fixed and not getattr(net, "dynamic_img_size", False)
        # A transformer of any size still needs a whole number of patches.
        self.multiple: int = net.patch_embed.patch_size[0] if getattr(net, "dynamic_img_size", False) else 1  # type: ignore
        self.in_channels = input_channels(net)

        tensors = [*net.parameters(), *net.buffers()]
        self.net = net if self.family == "own" else sharing_weights(net)
        if self.family == "transformers" and any(name.startswith("pooler.") for name in net.state_dict()):
            self.net.pooler = None  # Only some of a model's classes have one.
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros(()))
        self.register_buffer("mean", like.new_tensor(config["mean"]).view(-1, 1, 1))
        self.register_buffer("std", like.new_tensor(config["std"]).view(-1, 1, 1))
        reading = self._probe()
        self.channels, self.has_token = [maps.shape[1] for maps in reading.maps], bool(reading.tokens)
        self.attention = reading.attention is not None

    def normalize(self, images: Tensor) -> Tensor:
        """Turn images in [0, 1] into the network's input."""
        return normalize(images, self.mean, self.std, self.in_channels).to(self.mean.dtype)

    def blank_input(self) -> Tensor:
        """One input of a size that the network takes."""
        shape = self.usual_shape if self.fixed_size else [min(self.usual_size, 224)] * 2
        return self.mean.new_zeros(1, self.in_channels, *shape)

    def forward(self, x: Tensor, whole: bool = False) -> Any:
        """The maps; with ``whole``, the :class:`Reading` that holds them."""
        # Convolutions are faster with channels last. But a user's own code may rely on the usual layout, and
        # gradients in another layout than their weights' slow DDP down.
        last = self.family != "own" and not torch.is_grad_enabled()
        x = x.contiguous(memory_format=torch.channels_last) if last else x
        if self.multiple > 1:
            size = [max(1, round(side / self.multiple)) * self.multiple for side in x.shape[2:]]
            x = x if size == list(x.shape[2:]) else F.interpolate(x, size, mode="bilinear", antialias=True)
        maps, tokens, attention = self.reader(self.net, x, self.layers, self.attention)
        maps = [self._coarsen(map_) for map_ in maps]
        return Reading(maps, tokens, attention if attention is None else self._coarsen(attention)) if whole else maps

    def read(self, x: Tensor) -> Reading:
        """The maps, with their class tokens and the attention."""
        return self(x, whole=True)

    def _coarsen(self, map_: Tensor) -> Tensor:
        step = min(map_.shape[2:]) // self.grid if self.grid else 1
        return F.avg_pool2d(map_, step, ceil_mode=True) if step > 1 else map_

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _probe(self) -> Reading:
        """Run one image, to learn the widths and to shed the parameters that would get no gradient and trip DDP."""
        modes = {module: module.training for module in self.net.modules()}
        frozen = [parameter for parameter in self.net.parameters() if not parameter.requires_grad]
        # Reentrant checkpointing hides the parameters inside it from the graph.
        checkpointed = [module for module in modes if getattr(module, "grad_checkpointing", False) is True]
        ran: set[nn.Module] = set()
        hooks = [module.register_forward_pre_hook(lambda module, _: ran.add(module)) for module in modes]

        def switch(probing: bool) -> None:
            for parameter in frozen:
                parameter.requires_grad_(probing and parameter.is_floating_point())
            for module in checkpointed:
                module.grad_checkpointing = not probing  # type: ignore[assignment]
            for module, training in modes.items():
                module.training = training and not probing

        blank = self.blank_input()
        try:
            switch(True)
            reading = self.read(blank)
        except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise ValueError(
                f"Could not get feature maps out of {type(self.net).__name__} for an input of {tuple(blank.shape)} "
                f"({cause}). Wrap it in a module that returns (B, C, H, W) maps."
            ) from error
        finally:
            switch(False)
            for hook in hooks:
                hook.remove()
        if self.family != "own":
            outputs = [*reading.maps, *([] if reading.attention is None else [reading.attention])]
            _shed_unused(self.net, _leaves(outputs), ran)
        return reading


def sharing_weights(net: nn.Module) -> nn.Module:
    """A copy whose modules can be changed without changing the network, and whose tensors are the network's own."""
    return copy.deepcopy(net, {id(tensor): tensor for tensor in (*net.parameters(), *net.buffers())})


def _leaves(outputs: Sequence[Tensor]) -> set[int]:
    """The ids of the parameters that the outputs depend on."""
    seen: set[Any] = set()
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _shed_unused(net: nn.Module, used: set[int], ran: set[nn.Module]) -> None:
    for name, child in net.named_children():
        parameters = {id(parameter) for parameter in child.parameters()}
        if (parameters or name == "head") and used.isdisjoint(parameters) and ran.isdisjoint(child.modules()):
            # Tools that find modules by name, such as LoRA's, would take even a stand-in for the model's head.
            setattr(net, name, None if name == "head" else nn.Identity())
    for module in net.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if id(parameter) not in used:
                delattr(module, name)
                module.register_buffer(name, parameter.detach())
