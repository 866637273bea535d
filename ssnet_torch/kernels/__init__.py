"""Hand-written operators. Each folder registers one in op.py, with Numba loops in cpu.py and Triton ones in cuda.py."""

import os

# Noted here, since the loops are imported on first use, which may come after a fork.
PROCESS = os.getpid()
