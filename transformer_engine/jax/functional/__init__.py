"""The differentiable functions."""
