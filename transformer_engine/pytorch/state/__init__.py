"""The autocast state, and which plan a forward pass that is run again during backward gets."""
