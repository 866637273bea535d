"""Where, and at what precision, a model runs outside Lightning."""

import itertools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ssnet_torch.runtime.ranks import rank_and_size

_HALVES = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def default_device() -> str:
    """CUDA if there is a GPU, and else the CPU: never MPS, which has no float64."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def usable_device(name: str | torch.device | None) -> torch.device:
    """The device of that name, or else the default one, once it is sure that it works."""
    try:
        return torch.empty(0, device=name or default_device()).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:100]
        raise ValueError(f"Cannot use the device {name!r} ({cause}): give cpu, or a GPU such as cuda:0.") from error


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """The context in which a backbone runs at ``"32-true"``, ``"bf16-mixed"`` or ``"16-mixed"``."""
    if precision not in _HALVES:
        raise ValueError(f"Unknown precision {precision!r}: choose {' or '.join(_HALVES)}.")
    return torch.autocast(device.type, _HALVES[precision], enabled=_HALVES[precision] is not None)


def device_name(device: torch.device) -> str:
    """Such as ``cpu``, or ``cuda:0`` with the GPU's model."""
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def print_device(device: torch.device) -> None:
    """Tell a command's user where it runs, in one line on stderr from the first rank."""
    rank, size = rank_and_size()
    if rank == 0:
        print(f"Device: {device_name(device)}{f', in {size} processes' if size > 1 else ''}", file=sys.stderr)


def has_bfloat16(device: torch.device) -> bool:
    """Whether a device computes in bfloat16 itself. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def default_batch_size(device: torch.device, side: int | None) -> int:
    """Images in a pass without gradients. A GPU needs many small ones to be kept busy; a CPU gains nothing by more."""
    return min(max(2**22 // side**2, 16), 64) if device.type == "cuda" and side else 16


def device_of(module: nn.Module) -> torch.device:
    """Where a module's weights are; the CPU if it has none."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def to_device_of(module: nn.Module, inputs: Any) -> Any:
    """Move a tensor, or a list or dataclass of them, to the module's device. A module without weights takes any."""
    weight = next(itertools.chain(module.parameters(), module.buffers()), None)
    return inputs if weight is None else to_device(inputs, weight.device)


def to_device(inputs: Any, device: torch.device) -> Any:
    """Move the tensors in a batch. A list of uint8 images goes to a GPU in one copy, with no wait for the host."""
    # Only CUDA keeps the source alive until an unfinished copy is done.
    to_cuda = device.type == "cuda"

    def packs(part: Any) -> bool:
        images = part if to_cuda and isinstance(part, list) else []
        return bool(images) and all(isinstance(x, Tensor) and x.is_cpu and x.dtype == torch.uint8 for x in images)

    def move(part: Any) -> Any:
        if not packs(part):
            return part.to(device, non_blocking=to_cuda) if isinstance(part, Tensor) else part
        sizes = [image.numel() for image in part]
        pinned = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=True)
        pieces = torch.cat([image.flatten() for image in part], out=pinned).to(device, non_blocking=True).split(sizes)
        return [piece.view(image.shape) for piece, image in zip(pieces, part, strict=True)]

    return tree_map(move, inputs, is_leaf=packs)
