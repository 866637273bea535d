"""Each recipe chooses the stages of the one pipeline.

A recipe is a function that returns a ``Method``. Its keyword-only arguments are its settings, and it is given the
backbone if it has an argument named ``network``.
"""

from collections.abc import Callable

from ssnet_torch.models.model import Method
from ssnet_torch.models.recipes.bow import bow, roi_bow
from ssnet_torch.models.recipes.cnn import drop_in, dspmk, gap, gap_matched, ssnet
from ssnet_torch.models.recipes.paper import ssnet_paper, ssnet_sift_paper
from ssnet_torch.models.recipes.salient_parts import probe, salient
from ssnet_torch.models.recipes.sift import fisher_sift, scc, ssnet_sift

RECIPES: dict[str, Callable[..., Method]] = {
    "salient": salient,
    "ssnet": ssnet,
    "ssnet_sift": ssnet_sift,
    "ssnet_paper": ssnet_paper,
    "ssnet_sift_paper": ssnet_sift_paper,
    "scc": scc,
    "dspmk": dspmk,
    "roi_bow": roi_bow,
    "bow": bow,
    "drop_in": drop_in,
    "probe": probe,
    "gap": gap,
    "gap_matched": gap_matched,
    "fisher_sift": fisher_sift,
}
