"""How an export quantizes one weight."""

from __future__ import annotations

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.spec import NVFP4_RANGE, CastSpec
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.models.weight_gemms import plain_values
from transformer_engine.pytorch.module.shared_scales import amax_of, peer_weights
from transformer_engine.pytorch.quant.reference import scale_search
from transformer_engine.pytorch.serving import formats, packing
from transformer_engine.pytorch.serving.formats import Rows
from transformer_engine.pytorch.serving.rounding import InputMoments, accurate_copy
from transformer_engine.pytorch.serving.weights import (
    ExpertStack,
    Weight,
    merged_spec,
    packed_amaxes,
)
from transformer_engine.pytorch.tensor import QuantizedTensor
from transformer_engine.pytorch.tensor.stack import QuantizedStack


class Cast(NamedTuple):
    """How one weight is quantized."""

    weight: Weight
    spec: CastSpec
    dtype: torch.dtype  # that it is quantized from
    is_accurate: bool = False  # it is rounded by rounding.py, and not as the spec casts it

    @property
    def format(self) -> str:
        return formats.format_for(self.spec)

    def trained_amax(self) -> float | None:
        """The amax with which the forward pass quantizes a GEMM's weight to NVFP4."""
        if self.format != "nvfp4" or isinstance(self.weight, ExpertStack):
            return None
        matrix, peers = self.weight.matrix(), getattr(self.weight.layer, "_scale_peers", ())
        if isinstance(matrix, QuantizedTensor):
            values = matrix if matrix._spec.format == "nvfp4" else plain_values(matrix)
            return float(amax_of([values]))
        amax = amax_of([matrix, *peer_weights(peers)])
        return self.stored_amax(float(amax if self.dtype == matrix.dtype else amax.to(self.dtype)))

    def stored_amax(self, amax: float, number: int = 0) -> float:
        """The amax that one of `matrices` is stored with, given one that covers its values."""
        if merged_spec(self.weight) == self.spec:  # its values lie close to the old amax's grid
            return max(amax, packed_amaxes(self.weight)[number])
        if self.is_accurate:
            return amax
        given = torch.tensor(amax, dtype=torch.float32, device="cpu")
        return float(scale_search.stored_amax(given, self.spec, self.dtype))

    @property
    def nvfp4_range(self) -> float:
        """What its amax stands for."""
        return NVFP4_RANGE if self.is_accurate else self.spec.nvfp4_range

    def matrices(self) -> list[Tensor]:
        """The matrices that are quantized one by one."""
        weight, whole = self.weight, self.weight.matrix()
        if not isinstance(weight, ExpertStack):
            return [whole]
        if isinstance(whole, QuantizedStack):
            return [whole.matrix(index) for index in range(len(whole) * whole.parts)]
        parts = packing.parts_for(weight, self.spec)
        return [part for expert in whole for part in expert.chunk(parts)]

    def _rows_of(
        self, number: int, matrix: Tensor, amax: float | None, inputs: InputMoments | None
    ) -> Rows:
        name, spec = self.weight.name, self.spec
        if isinstance(matrix, QuantizedTensor) and matrix._spec == spec:
            row = matrix.copies().row
            if row is not None and (row.amax is None or amax in (None, float(row.amax))):
                return formats.rows_of(name, row)
        values = plain_values(matrix, self.dtype)
        if merged_spec(self.weight) == spec:
            if amax is None and spec.format == "nvfp4":
                amax = self.stored_amax(float(amax_of([values])), number)
            seed = zlib.crc32(f"{name}.{number}".encode())
            return packing.merged_rows(name, values, spec, amax, seed)
        if self.is_accurate:
            return formats.rows_of(name, accurate_copy(values, spec, amax, inputs))
        return formats.rows_of(name, packing.row_copy(values, spec, amax))

    def rows(self, amax: float | None, inputs: InputMoments | None) -> Rows:
        """Quantizes the weight, and returns it on the host."""
        parts = (self._rows_of(*each, amax, inputs) for each in enumerate(self.matrices()))
        rows = formats.joined([part.map(Tensor.cpu) for part in parts])
        return rows.map(lambda tensor: tensor.unflatten(0, self.weight.matrix().shape[:-1]))

    def round_into(self, stored: Tensor) -> None:
        """Writes the values that the forward pass multiplies, in the shape of the parameter."""
        amax, is_stack = self.trained_amax(), isinstance(self.weight, ExpertStack)
        copies = (
            packing.row_copy(plain_values(m, self.dtype), self.spec, amax) for m in self.matrices()
        )
        values = torch.cat([quant.dequantize(row, stored.dtype).cpu() for row in copies])
        target = stored.mT if is_stack and self.weight.is_transposed else stored  # type: ignore[union-attr]
        target.copy_(values.view(target.shape))
