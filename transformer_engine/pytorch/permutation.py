"""`moe.permutation`, under the name by which clients import it."""

from transformer_engine.pytorch.moe.permutation import *  # noqa: F403
