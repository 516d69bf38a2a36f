"""What the front ends share: recipes, plans and the compiled core. Imports no framework."""

from transformer_engine.common import recipe

__all__ = ["recipe"]
