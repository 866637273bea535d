"""The optimiser and schedule of fine-tuning."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from timm.optim import param_groups_layer_decay
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.fittable import Fittable

MakeOptimizer = Callable[[Iterable], Optimizer]
MakeScheduler = Callable[[Optimizer], lr_scheduler.LRScheduler]

_ADAMW = functools.partial(torch.optim.AdamW, lr=1e-4, weight_decay=0.01)
_BACKBONE_SHARE = 0.3
_WARM_UP = 0.1


def fine_tuning_optimizer(
    model: nn.Module,
    make: MakeOptimizer | None,
    *,
    lr: float | None,
    backbone_lr: float | None,
    weight_decay: float | None,
    layer_decay: float,
) -> Optimizer:
    """An optimiser with ``backbone_lr`` for what has already learnt from data: the backbone and the fitted stages.

    Values left as None follow the optimiser's own. Biases, norms and fitted stages get no weight decay.
    """
    make = make or _ADAMW
    own = make([nn.Parameter(torch.zeros(1, 1))]).defaults
    lr = own["lr"] if lr is None else lr
    backbone_lr = own["lr"] * _BACKBONE_SHARE if backbone_lr is None else backbone_lr
    weight_decay = own.get("weight_decay", 0.0) if weight_decay is None else weight_decay

    learnt = [part for part in model.modules() if isinstance(part, Backbone | Fittable)]
    slow = {parameter for part in learnt for parameter in part.parameters()}
    undecayed = {parameter for part in learnt if isinstance(part, Fittable) for parameter in part.parameters()}
    networks = [part.net for part in learnt if isinstance(part, Backbone)] or [model]
    scales = {key: value for network in networks for key, value in _layer_scales(network, layer_decay).items()}
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        rate = (backbone_lr if parameter in slow else lr) * scales.get(parameter, 1)
        decay = weight_decay if parameter.ndim > 1 and parameter not in undecayed else 0.0
        groups.setdefault((rate, decay), []).append(parameter)
    return make([{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()])


def _layer_scales(network: nn.Module, decay: float) -> dict[nn.Parameter, float]:
    """1 for the weights of the last layer that is trained, and ``decay`` times less for each layer before it."""
    groups = param_groups_layer_decay(network, layer_decay=decay) if decay != 1 else []
    top = max((group["lr_scale"] for group in groups), default=1)
    return {parameter: group["lr_scale"] / top for group in groups for parameter in group["params"]}


def scheduler_config(scheduler: lr_scheduler.LRScheduler, interval: str | None) -> dict[str, Any]:
    """How Lightning is to run a scheduler: by default each epoch, but each step for those that are made for steps."""
    by_step = isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
    monitor = getattr(scheduler, "monitor", "val_loss")
    return {"scheduler": scheduler, "interval": interval or ("step" if by_step else "epoch"), "monitor": monitor}


def warm_cosine(optimizer: Optimizer, steps: int) -> lr_scheduler.LambdaLR:
    """Rise over the first tenth of the steps, then fall to zero along a cosine."""
    warm = max(1, round(_WARM_UP * steps))

    def factor(step: int) -> float:
        return min((step + 1) / warm, (1 + math.cos(math.pi * min(1, max(0, step - warm) / max(1, steps - warm)))) / 2)

    return lr_scheduler.LambdaLR(optimizer, factor)
