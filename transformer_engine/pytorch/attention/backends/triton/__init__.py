"""Kernels in Triton. `attention` is a back end, and imports Triton on first use."""
