# mypy: allow-untyped-defs
"""The smallest Triton kernel, which shows whether Triton can build and launch any."""

import torch
import triton
import triton.language as tl


@triton.jit
def _store_zero(out):
    tl.store(out, 0)


def launch() -> None:
    _store_zero[(1,)](torch.empty(1, dtype=torch.int32, device="cuda"))
