"""Read a transformer's attention without changing how it runs."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ssnet_torch.functional.core.precision import widen


class LastAttention(TorchFunctionMode):
    """Within this block, note the last attention: a call to ``scaled_dot_product_attention``, or an unfused softmax.

    Those calls are where timm's and Hugging Face's transformers agree, whatever their rotary embeddings, norms and
    adapters. Unlike a hook, a mode belongs to one thread.
    """

    def __init__(self, wanted: bool) -> None:
        super().__init__()
        self.wanted = wanted
        self.call: dict[str, Any] | None = None

    def __enter__(self) -> Self:
        return super().__enter__() if self.wanted else self

    def __exit__(self, *error: Any) -> None:
        if self.wanted:
            super().__exit__(*error)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.scaled_dot_product_attention:
            self.call = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | (kwargs or {})
        elif func in (Tensor.softmax, F.softmax, torch.softmax) and result.ndim == 4:
            self.call = {"weights": result}
        return result

    def of_first_token(self) -> Tensor | None:
        """``(B, N)``: the first token's attention to all tokens, averaged over heads; None if there was no call."""
        if self.call is None:
            return None
        if "weights" in self.call:
            return widen(self.call["weights"][:, :, 0]).mean(1)
        query, key, bias = self.call["query"], self.call["key"], self.call.get("attn_mask")
        scores = (widen(query[:, :, :1]) * key).sum(3) * (self.call.get("scale") or query.shape[3] ** -0.5)
        if bias is not None and bias.is_floating_point():
            scores = scores + bias[..., 0, :]
        return scores.softmax(2).mean(1)
