"""Arguments that hold a value for each member of a batch. See `batches`.

Each kind gives one member's value, and without making any view gives what all members have in
common and where their tensors are.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.spec import CastSpec, round_up
from transformer_engine.pytorch.linear.recordings import MAX_REMEMBERED
from transformer_engine.pytorch.quant.interface import Delayed, Operand, storage_of
from transformer_engine.pytorch.quant.native.gemms import ALIGNMENT
from transformer_engine.pytorch.runtime.operators import is_plain

Addresses = list[Sequence[int]]  # for each of a value's tensors, its address in each member
UNRECORDABLE = object()  # in place of a form


def _form_of(value: Any) -> Hashable:
    """All that a recording depends on."""
    if value is None or type(value) is float:
        return value
    if type(value) is Delayed:
        return Delayed
    if type(value) is Operand:  # its other fields give its tensors' shapes
        return value[3:] if is_plain(value.data) else UNRECORDABLE
    if not is_plain(value) or value.is_neg():
        return UNRECORDABLE
    return value.shape, value.stride(), value.dtype


class Each(NamedTuple):
    """A tensor, an operand, an entry of delayed scales, a float or None for each member."""

    values: Sequence[Any]

    def member(self, index: int) -> Any:
        value = self.values[index]
        return value.at_front() if type(value) is Delayed else value

    def form(self) -> Hashable:
        forms = set(map(_form_of, self.values))
        return forms.pop() if len(forms) == 1 else UNRECORDABLE

    def addresses(self) -> Addresses:
        first, values = self.values[0], self.values
        if type(first) is Delayed:
            return [
                [entry.scales.data_ptr() + 4 * entry.index for entry in values],
                [entry.amaxes.data_ptr() + 4 * entry.index for entry in values],
            ]
        if type(first) is Operand:
            tensors = zip(*map(Operand.tensors, values), strict=True)
            return [list(map(Tensor.data_ptr, column)) for column in tensors]
        return [list(map(Tensor.data_ptr, values))] if isinstance(first, Tensor) else []


class Rows(NamedTuple):
    """Member i takes a matrix's rows from bounds[i] to bounds[i + 1]."""

    matrix: Tensor
    bounds: Sequence[int]

    def member(self, index: int) -> Tensor:
        return self.matrix[self.bounds[index] : self.bounds[index + 1]]

    def form(self) -> Hashable:
        return _form_of(self.matrix[:0])

    def addresses(self) -> Addresses:
        base, step = self.matrix.data_ptr(), self.matrix.stride(0) * self.matrix.element_size()
        return [[base + step * first for first in self.bounds[:-1]]]


_Piece = tuple[tuple[int, ...], torch.dtype]


def _pieces(spec: CastSpec, rows: int, cols: int) -> list[_Piece]:
    data_shape, scale_shape, scale_dtype, has_amax = storage_of(spec, rows, cols, True)
    amax: list[_Piece] = [((1,), torch.float32)] if has_amax else []
    return [(data_shape, torch.uint8), (scale_shape, scale_dtype), *amax]


@functools.lru_cache(MAX_REMEMBERED)
def _aligned_sizes(spec: CastSpec, rows: int, cols: int) -> list[int]:
    pieces = _pieces(spec, rows, cols)
    return [round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT) for shape, dtype in pieces]


class PoolLayout(NamedTuple):
    """Where the column copies of several matrices lie in one buffer."""

    spec: CastSpec
    rows: int | Sequence[int]  # of all, or of each
    cols: int
    starts: list[int]  # of each member's tensors in turn; then the end
    tensors: int  # that a member has


class Pool(NamedTuple):
    """A column copy for each member, in one buffer."""

    memory: Tensor
    layout: PoolLayout

    @staticmethod
    def empty(
        like: Tensor, members: int, spec: CastSpec, rows: int | Sequence[int], cols: int
    ) -> Pool:
        if isinstance(rows, int):
            sizes = _aligned_sizes(spec, rows, cols) * members
        else:
            sizes = [size for count in rows for size in _aligned_sizes(spec, count, cols)]
        starts = [0, *itertools.accumulate(sizes)]
        layout = PoolLayout(spec, rows, cols, starts, len(sizes) // members)
        return Pool(like.new_empty(starts[-1], dtype=torch.uint8), layout)

    def member(self, index: int) -> Operand:
        spec, heights, cols, starts, count = self.layout
        rows = heights if isinstance(heights, int) else heights[index]
        tensors = [
            self.memory.narrow(0, start, math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
            for start, (shape, dtype) in zip(
                starts[count * index :], _pieces(spec, rows, cols), strict=False
            )
        ]
        amax = tensors[2] if count == 3 else None
        return Operand(tensors[0], tensors[1], amax, spec, True, rows, cols)

    def form(self) -> Hashable:
        spec, rows, cols, _, _ = self.layout
        if not is_plain(self.memory):
            return UNRECORDABLE
        return spec, rows if isinstance(rows, int) else None, cols

    def addresses(self) -> Addresses:
        base, (_, _, _, starts, count) = self.memory.data_ptr(), self.layout
        return [[base + start for start in starts[at:-1:count]] for at in range(count)]


Members = Each | Rows | Pool
