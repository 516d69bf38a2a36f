"""The autograd function of all linear layers. It takes plans and reads no global state."""
