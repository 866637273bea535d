"""Encoders by name, for the recipes that let a setting choose one."""

from collections.abc import Callable
from typing import Any

from ssnet_torch.nn.codebooks.assignment import LLC, HardAssignment, SoftAssignment, SparseCoding
from ssnet_torch.nn.codebooks.encoder import Encoder
from ssnet_torch.nn.codebooks.fisher import FisherVector
from ssnet_torch.nn.codebooks.vlad import VLAD

ENCODERS: dict[str, Callable[..., Encoder]] = {
    "fisher": FisherVector,
    "vlad": VLAD,
    "llc": LLC,
    "sparse": SparseCoding,
    "soft": SoftAssignment,
    "hard": HardAssignment,
}


def create_encoder(name: str, in_features: int, num_codewords: int | None, **settings: Any) -> Encoder:
    """By default with the SSNet paper's codebook size: 128 for Fisher vectors and VLAD, and 1,000 for the others."""
    if name not in ENCODERS:
        raise ValueError(f"Unknown encoder {name!r}: choose one of {', '.join(ENCODERS)}.")
    size = [] if num_codewords is None else [num_codewords]
    return ENCODERS[name](in_features, *size, **settings)
