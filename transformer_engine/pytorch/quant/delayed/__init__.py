"""Delayed scaling: amax histories, and when scales are updated from them."""
