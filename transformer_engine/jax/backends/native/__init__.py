"""The compiled core, through XLA's foreign function interface."""

from __future__ import annotations

from functools import partial

from transformer_engine.jax.backends.interface import Backend
from transformer_engine.jax.backends.native import attention, casts, products


def backend_on(index: int) -> Backend:
    """For the host, or for GPUs like the one with this index."""
    functions = (
        casts.quantize,
        casts.dequantize,
        products.gemm,
        attention.why_not,
        attention.forward,
        attention.backward,
    )
    return Backend(*(partial(function, index) for function in functions))
