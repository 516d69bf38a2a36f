"""`moe.router`, under the name by which clients import it."""

from transformer_engine.pytorch.moe.router import *  # noqa: F403
