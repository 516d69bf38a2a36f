"""The autocast state, and how it follows a checkpoint into its recomputation."""
