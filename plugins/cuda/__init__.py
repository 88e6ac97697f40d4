"""The operator on a GPU: Triton kernels, their launch plan, and the CUDA driver calls that run it."""
