"""The autocast state, and everything that depends on how PyTorch is running us."""
