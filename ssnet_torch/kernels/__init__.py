"""Hand-written loops (Numba on the CPU, Triton on CUDA), registered with ``torch.library``. Private."""
