"""The two heads, from ``(B, F)`` descriptors to ``(B, K)`` logits."""

from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.core.products import matmul
from ssnet_torch.nn.fittable import TracksTraining


class LinearHead(nn.Linear, TracksTraining):
    """A linear layer for unit-length descriptors, solved under a ``"ridge"`` penalty or as a linear ``"svm"``.

    It lengthens its input by a constant, so that it learns at the rates that suit a network's usual classifier.
    """

    gain = 10.0

    def __init__(self, in_features: int, num_classes: int, solver: str = "ridge") -> None:
        if solver not in ("ridge", "svm"):
            raise ValueError(f"Unknown head {solver!r}: choose 'ridge' or 'svm'.")
        super().__init__(in_features, num_classes)
        self.solver = solver
        self.remember_start()

    def forward(self, input: Tensor) -> Tensor:
        x = widen(input)
        return self.gain * matmul(x, self.weight.T.to(x.dtype)) + self.bias


def keep_gain_outside(head: Any) -> None:
    """An adapter such as LoRA takes its ``base_layer`` for a plain linear one, so the gain moves to its own input.

    Merged into the weights, it then counts as much as it did beside them.
    """
    base = getattr(head, "base_layer", head)
    if isinstance(base, LinearHead):
        if base is not head and base.gain != 1:
            head.register_forward_pre_hook(_apply_gain)
        base.gain = LinearHead.gain if base is head else 1.0


def _apply_gain(adapter: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return LinearHead.gain * inputs[0]


class KernelHead(nn.Module):
    """A kernel against stored descriptors, then a linear layer. Solving fills it with an SVM's support vectors.

    Args:
        kernel: A module from ``(n, F)`` and ``(m, F)`` to their ``(n, m)`` similarities.
        in_features: F.
        num_classes: K.
    """

    solver = "svm"
    support: Tensor
    weight: Tensor

    def __init__(self, kernel: nn.Module, in_features: int, num_classes: int) -> None:
        super().__init__()
        self.kernel, self.in_features, self.out_features = kernel, in_features, num_classes
        # Buffers, since their size is known only once solved, when an optimiser may already hold the parameters.
        self.register_buffer("support", torch.zeros(0, in_features))
        self.register_buffer("weight", torch.zeros(num_classes, 0))
        self.bias = nn.Parameter(torch.zeros(num_classes))
        self.register_load_state_dict_pre_hook(resize_on_load)

    @property
    def is_trained(self) -> bool:
        """Whether it has been solved."""
        return self.support.shape[0] > 0

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_trained:
            raise RuntimeError("The SVM is not fitted: call ssnet_torch.fit(model, loader) with labels first.")
        similarities = self.kernel(x, self.support)
        return matmul(similarities, self.weight.T.to(similarities.dtype)) + self.bias


def resize_on_load(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A hook that gives a module's own buffers the stored shapes, before their values are loaded."""
    for name, buffer in list(module.named_buffers(recurse=False)):
        if prefix + name in state:
            setattr(module, name, buffer.new_empty(state[prefix + name].shape))


Head = nn.Linear | KernelHead
