"""Implementations of the casts and products: the compiled core, and plain PyTorch."""
