"""The older name of `quantization`, under which clients import it."""

from transformer_engine.pytorch.quantization import *  # noqa: F403
