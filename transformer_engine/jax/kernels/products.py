"""gemm: the lines of one copy times the lines of another."""

from __future__ import annotations

from dataclasses import dataclass

from jax import Array
from jax.typing import DTypeLike

from transformer_engine.jax.backends.interface import Backend
from transformer_engine.jax.kernels.copies import Copy, Form
from transformer_engine.jax.kernels.partitioning import Dims, Shard
from transformer_engine.jax.kernels.primitive import run


@dataclass(frozen=True)
class _Gemm:
    a: Form
    b: Form
    dtype: DTypeLike
    precision: str

    def dims(self) -> tuple[list[Dims], list[Dims]]:
        return [*self.a.dims(), *self.b.dims(), self.b.lines], [self.a.lines + self.b.lines]

    def compute(self, backend: Backend, shard: Shard, /, *arrays: Array) -> list[Array]:
        count = len(self.a.dims())
        a, b = self.a.merge(arrays[:count], shard), self.b.merge(arrays[count : 2 * count], shard)
        bias = arrays[-1].ravel() if len(arrays) > 2 * count else None
        if not shard.axes(self.a.length):
            out = backend.gemm(a, b, bias, self.dtype, self.precision)
        else:
            out = shard.sum(backend.gemm(a, b, None, self.dtype, self.precision), self.a.length)
            out = out if bias is None else out + bias[None]
        return [out.reshape(shard.shape(self.a.lines + self.b.lines))]


def gemm(a: Copy, b: Copy, dtype: DTypeLike, precision: str, bias: Array | None = None) -> Array:
    """a b^T + bias, in the shape of a's lines and b's. The bias has `dtype` and that of b's."""
    return run(_Gemm(a.form, b.form, dtype, precision), *a.arrays, *b.arrays, bias)[0]
