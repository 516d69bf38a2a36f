"""Fused attention, forward and backward. Its batch and heads can be sharded."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

from jax import Array

from transformer_engine.jax.backends.interface import Attention, Backend, Band, Sequences
from transformer_engine.jax.backends.reference import REFERENCE
from transformer_engine.jax.kernels.partitioning import Dim, Dims, Shard
from transformer_engine.jax.kernels.primitive import run


@dataclass(frozen=True)
class _Attend:
    batch: int
    kv_heads: int
    scale: float
    band: Band
    deterministic: bool
    backward: bool  # takes out, lse and dout first

    def dims(self) -> tuple[list[Dims], list[Dims]]:
        batch, heads = Dim("b", self.batch, self.batch), Dim("h", self.kv_heads, self.kv_heads)
        rows: Dims = (batch, None, heads, None)
        lse: Dims = (batch, heads, None)
        inputs: list[Dims] = [rows] * 3 + [(batch, None)] * len(Sequences._fields)
        return ([rows, lse, rows, *inputs], [rows] * 3) if self.backward else (inputs, [rows, lse])

    def compute(self, backend: Backend, shard: Shard, /, *arrays: Array) -> list[Array]:
        q, k, v, *sequences = arrays[3:] if self.backward else arrays
        problem = Attention(
            q, k, v, Sequences(*sequences), self.scale, self.band, self.deterministic
        )
        if reason := backend.why_not_attention(problem, self.backward):
            message = f"attention holds all its scores, since the core refuses: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            backend = REFERENCE
        if self.backward:
            return backend.attention_backward(problem, *arrays[:3])
        return backend.attention_forward(problem)


def _run(problem: Attention, *saved: Array) -> list[Array]:
    q, k, v, sequences, scale, band, deterministic = problem
    kernel = _Attend(len(q), k.shape[2], scale, band, deterministic, bool(saved))
    return run(kernel, *saved, q, k, v, *sequences)


def attention_forward(problem: Attention) -> list[Array]:
    """The output, and the log-sum-exp [batch, heads, queries]."""
    return _run(problem)


def attention_backward(problem: Attention, out: Array, lse: Array, dout: Array) -> list[Array]:
    """dq, dk and dv."""
    return _run(problem, out, lse, dout)
