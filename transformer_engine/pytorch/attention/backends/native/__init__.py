"""Calls of the core's attention kernels."""
