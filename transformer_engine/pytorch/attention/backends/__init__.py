"""The attention back ends, and the choice among them."""
