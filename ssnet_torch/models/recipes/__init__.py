"""Each recipe chooses the stages of the one pipeline.

A recipe is a function that returns a ``Method``. Its keyword-only arguments are its settings, and it is given the
backbone if it has an argument named ``network``.
"""

from collections.abc import Callable

from ssnet_torch.models.model import Method
from ssnet_torch.models.recipes.cnn import drop_in, dspmk, gap, gap_matched, ssnet

RECIPES: dict[str, Callable[..., Method]] = {
    "ssnet": ssnet,
    "dspmk": dspmk,
    "drop_in": drop_in,
    "gap": gap,
    "gap_matched": gap_matched,
}
