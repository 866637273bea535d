"""Where, and at what precision, a model runs outside Lightning."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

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


def to_device_of(module: nn.Module, inputs: Any) -> Any:
    """Move a tensor, or a list or dataclass of them, to the module's device."""
    device = next((tensor.device for tensor in (*module.parameters(), *module.buffers())), None)
    # Only CUDA keeps the source alive until an unfinished copy is done.
    to_cuda = device is not None and device.type == "cuda"
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=to_cuda), inputs)
