"""Block-sparse attention: block lists and the ways to make them."""
