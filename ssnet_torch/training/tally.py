"""Collect the outputs of an evaluation, counting each image once however many ranks share the work."""

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from ssnet_torch.runtime.ranks import gather


class Tally:
    """The logits and labels of one pass over a loader."""

    def __init__(self, loader: object) -> None:
        sampler = getattr(loader, "sampler", None)
        # This sampler evens out the ranks by repeating images at the end, which keeps them in step but must not count.
        padded = isinstance(sampler, DistributedSampler)
        self.own = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)) if padded else None  # type: ignore
        self.parts: list[tuple[Tensor, Tensor]] = []

    def add(self, logits: Tensor, labels: Tensor) -> None:
        # A loader worker's tensor keeps a file open for as long as it lives.
        self.parts.append((logits.detach().float(), labels.clone()))

    def total(self) -> tuple[Tensor, Tensor]:
        """All ranks' ``(n, K)`` logits and their labels."""
        own = [torch.cat(column)[: self.own].cpu() for column in zip(*self.parts, strict=True)]
        logits, labels = (torch.cat(column) for column in zip(*filter(None, gather(own)), strict=True))
        return logits, labels
