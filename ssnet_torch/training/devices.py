"""Where, and at what precision, a model runs outside Lightning."""

import torch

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
