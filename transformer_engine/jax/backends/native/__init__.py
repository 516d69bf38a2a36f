"""The compiled core, through XLA's foreign function interface."""

from __future__ import annotations

from functools import partial

from transformer_engine.jax.backends.interface import Backend
from transformer_engine.jax.backends.native import attention, casts, products


def backend_on(index: int) -> Backend:
    """For the host, or for GPUs like the one with this index."""
    return Backend(
        partial(casts.quantize, index),
        partial(casts.dequantize, index),
        partial(products.gemm, index),
        partial(attention.why_not, index),
        partial(attention.forward, index),
        partial(attention.backward, index),
    )
