"""gemm: a b^T of two quantized copies, whose lines both run along the reduction dimension."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from transformer_engine.jax.backends.interface import Backend, Operand
from transformer_engine.jax.kernels.copies import Copy, Form
from transformer_engine.jax.kernels.partitioning import Dims, Shard
from transformer_engine.jax.kernels.primitive import run


def _operand(
    backend: Backend, form: Form, arrays: Sequence[Array], first: int, shard: Shard
) -> Operand:
    """The copy whose arrays start at the kernel's input number `first`."""
    operand = form.merge(arrays[first : first + len(form.dims())], shard)
    if form.spec.layout != "folded" or not shard.was_gathered(first, form.length):
        return operand
    # Each device has folded its part of a line to a scale of its own, so most blocks would count
    # as outliers, which are slow. BF16 holds MXFP8's values exactly.
    values = backend.dequantize(operand, jnp.bfloat16)
    return backend.quantize(values, form.spec, (form.columnwise,), None, False, None)[0][0]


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
        a = _operand(backend, self.a, arrays, 0, shard)
        b = _operand(backend, self.b, arrays, count, shard)
        bias = arrays[-1].ravel() if len(arrays) > 2 * count else None
        if not shard.axes(self.a.length):
            out = backend.gemm(a, b, bias, self.dtype, self.precision)
        else:
            out = shard.sum(backend.gemm(a, b, None, self.dtype, self.precision), self.a.length)
            out = out if bias is None else out + bias[None]
        return [out.reshape(shard.shape(self.a.lines + self.b.lines))]


def gemm(a: Copy, b: Copy, dtype: DTypeLike, precision: str, bias: Array | None = None) -> Array:
    """Returns a b^T + bias, shaped [*a's lines, *b's lines]. The bias is b's lines in `dtype`."""
    return run(_Gemm(a.form, b.form, dtype, precision), *a.arrays, *b.arrays, bias)[0]
