"""The operator on the CPU, in Numba."""
