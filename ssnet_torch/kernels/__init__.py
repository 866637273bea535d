"""Hand-written loops (Numba on the CPU, Triton on CUDA), registered with ``torch.library``. Private."""

import os

# Noted here, since the loops are imported on first use, which may come after a fork.
PROCESS = os.getpid()
