"""The optimiser and schedule of fine-tuning."""

import math

import torch
from torch import nn

from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.fittable import Fittable

_WARM_UP = 0.1


def fine_tuning_optimizer(model: nn.Module, lr: float, backbone_lr: float, weight_decay: float) -> torch.optim.AdamW:
    """AdamW, with ``backbone_lr`` for all that has already learnt from data: the backbone and the fitted stages."""
    learnt = [part for part in model.modules() if isinstance(part, Backbone | Fittable)]
    slow = {parameter for part in learnt for parameter in part.parameters()}
    undecayed = {parameter for part in learnt if isinstance(part, Fittable) for parameter in part.parameters()}
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        decay = weight_decay if parameter.ndim > 1 and parameter not in undecayed else 0.0
        groups.setdefault((backbone_lr if parameter in slow else lr, decay), []).append(parameter)
    return torch.optim.AdamW(
        [{"params": ps, "lr": rate, "weight_decay": decay} for (rate, decay), ps in groups.items()]
    )


def warm_cosine(optimizer: torch.optim.Optimizer, steps: float) -> torch.optim.lr_scheduler.LambdaLR:
    """Rise over the first tenth of the steps, then fall to zero along a cosine."""
    if not 0 <= steps < math.inf:
        raise ValueError("Fine-tuning needs to know its length: set max_epochs or max_steps.")
    warm = max(1, round(_WARM_UP * steps))

    def factor(step: int) -> float:
        return min((step + 1) / warm, (1 + math.cos(math.pi * min(1, max(0, step - warm) / max(1, steps - warm)))) / 2)

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
