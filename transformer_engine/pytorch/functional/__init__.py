"""Autograd functions. They take plans, and read no global state."""
