"""Collectives on quantized tensors, and how ranks share a layer."""
