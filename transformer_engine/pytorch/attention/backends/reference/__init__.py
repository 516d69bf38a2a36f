"""Attention in plain PyTorch: the specification and the tests' oracle."""
