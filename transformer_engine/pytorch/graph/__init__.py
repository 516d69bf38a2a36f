"""Runs modules as CUDA graphs."""

from transformer_engine.pytorch.graph.callables import make_graphed_callables

__all__ = ["make_graphed_callables"]
