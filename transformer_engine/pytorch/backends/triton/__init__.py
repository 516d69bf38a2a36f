"""Attention kernels in Triton. `attention` is the back end, and imports Triton on first use."""
