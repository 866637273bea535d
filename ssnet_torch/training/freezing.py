"""The parts of a model that stay as they are while the rest is trained."""

from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.parts import Branches


class Freezer:
    """Keeps frozen parts in eval mode, with the BatchNorm statistics that they had when it was made.

    Args:
        model: The model in training.
        freeze_norm: Whether every BatchNorm is frozen, and not only those of frozen parts.
    """

    def __init__(self, model: nn.Module, freeze_norm: bool) -> None:
        self.model, self.freeze_norm = model, freeze_norm
        self.backbones = [part for part in model.modules() if isinstance(part, Backbone)]
        norms = (part for part in model.modules() if isinstance(part, _BatchNorm))
        self.statistics = {norm: {name: value.clone() for name, value in norm.named_buffers()} for norm in norms}

    def start_epoch(self, freeze_backbone: bool) -> None:
        """Put the frozen parts in eval mode, and all else in training mode."""
        self.model.train()
        for backbone in self.backbones:
            if freeze_backbone or _is_frozen(backbone):
                backbone.eval()
        for norm, statistics in self.statistics.items():
            if self.freeze_norm or _is_frozen(norm) or not norm.training:
                # Stochastic weight averaging resets the statistics, and a frozen layer would never measure them again.
                norm.eval().load_state_dict(norm.state_dict() | statistics)

    def drop_backbone_gradients(self) -> None:
        """Freeze the backbone for a step. DDP would never average a parameter that it first saw without gradients."""
        for backbone in self.backbones:
            backbone.zero_grad()


def allow_unused_layers(trainer: Trainer, model: nn.Module) -> None:
    """Where the head has dropped parts, the backbone's last layers may get no gradients, and DDP has to be told."""
    dropped = any(isinstance(part, Branches) and part.kept_widths != part.widths for part in model.modules())
    if dropped and isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True


def _is_frozen(part: nn.Module) -> bool:
    """Whether the user has switched off the gradients of all its weights."""
    return {parameter.requires_grad for parameter in part.parameters()} == {False}
