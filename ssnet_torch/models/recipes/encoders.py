"""Encoders by name, for the recipes that let a setting choose one."""

from collections.abc import Callable
from typing import Any

from ssnet_torch.nn.assignment import HardAssignment, SoftAssignment
from ssnet_torch.nn.encoder import Encoder
from ssnet_torch.nn.fisher import FisherVector
from ssnet_torch.nn.llc import LLC
from ssnet_torch.nn.sparse_code import SparseCoding
from ssnet_torch.nn.vlad import VLAD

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
