"""Implementations on one device: the core, and jax.numpy."""
