"""Makes a model's new parameters from a checkpoint, without touching the model."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from transformer_engine.common.spec import NVFP4, CastSpec
from transformer_engine.pytorch.models.weight_gemms import WeightGemm
from transformer_engine.pytorch.module import converted
from transformer_engine.pytorch.module.base import resolve_device
from transformer_engine.pytorch.module.shared_scales import amax_of
from transformer_engine.pytorch.quant import Quantized
from transformer_engine.pytorch.serving import formats, packing
from transformer_engine.pytorch.serving.layouts import check_range
from transformer_engine.pytorch.serving.renamed import Renamed
from transformer_engine.pytorch.serving.rounding import InputMoments, accurate_copy
from transformer_engine.pytorch.serving.slots import Slot
from transformer_engine.pytorch.serving.weights import ExpertStack, Weight, shapes_of
from transformer_engine.pytorch.tensor import TENSOR_CLASSES, QuantizedTensor
from transformer_engine.pytorch.tensor.stack import QuantizedStack
from transformer_engine.pytorch.tensor.storage import check_high_precision


class Target(NamedTuple):
    """Where a tensor goes. None leaves it to the tensor that it replaces."""

    device: torch.device | None
    dtype: torch.dtype | None
    kept_in_fp32: set[str]  # by key

    def device_for(self, old: Tensor) -> torch.device:
        return self.device or (resolve_device(None) if old.is_meta else old.device)

    def dtype_for(self, key: str, old: Tensor, is_parameter: bool) -> torch.dtype:
        if not old.is_floating_point():
            return old.dtype
        if key in self.kept_in_fp32:
            return torch.float32
        return self.dtype if self.dtype is not None and is_parameter else old.dtype


def _is_held_across(weight: Weight) -> bool:
    """Whether the parameter is the transpose of `matrix()` in high precision."""
    if isinstance(weight, ExpertStack):
        return weight.is_transposed
    return converted.is_conv1d(weight.layer)


class Parameters:
    """`ties` has, for each of the model's keys, all keys of the same tensor."""

    def __init__(self, reader: Renamed, target: Target, ties: dict[str, list[str]]) -> None:
        self._reader, self._target, self._ties = reader, target, ties

    def _values(
        self, keys: list[str], shape: tuple[int, ...], old: Tensor, is_conv1d: bool
    ) -> Tensor:
        """Reads a tensor that may be stored under any of `keys`, in its parameter's orientation."""
        reader = self._reader
        key, *twins = [key for key in keys if key in reader] or keys[:1]
        stored = reader.values(key)
        if is_conv1d and reader.is_quantized(key):
            stored = stored.t()
        is_narrow = stored.element_size() == 1 and stored.dtype != old.dtype
        is_same_kind = stored.is_floating_point() == old.is_floating_point()
        if stored.shape != shape or is_narrow or not is_same_kind:
            needed = f"the model needs {old.dtype} {list(shape)}"
            raise reader.fault(key, f"is {stored.dtype} {list(stored.shape)}; {needed}")
        for twin in twins:
            if not torch.equal(reader.values(twin), stored):
                raise reader.fault(twin, f"differs from {key}, which the model ties it to")
        return stored

    def plain(self, slots: list[Slot]) -> Tensor:
        """One tensor for all the slots, so that ties stay."""
        (key, module, name), old = slots[0], slots[0].tensor
        is_conv1d = name == "weight" and converted.is_conv1d(module)
        stored = self._values([slot.key for slot in slots], tuple(old.shape), old, is_conv1d)
        dtype = self._target.dtype_for(key, old, isinstance(old, Parameter))
        device = self._target.device_for(old)
        new = stored.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        check_range(key, stored, new)
        return Parameter(new, old.requires_grad) if isinstance(old, Parameter) else new

    def _form(self, weight: Weight) -> tuple[torch.device, torch.dtype]:
        key, old = next(iter(shapes_of(weight))), weight.matrix()
        dtype = self._target.dtype_for(key, old, True)
        check_high_precision(f"the dtype of {key}", dtype)
        return self._target.device_for(old), dtype

    def as_stored(self, weight: Weight) -> QuantizedTensor | None:
        """The weight in its stored format. None if it has none, or none that a layer can hold."""
        reader, shapes = self._reader, shapes_of(weight)
        first = next(iter(shapes))
        if not any(map(reader.is_quantized, shapes)):
            return None
        is_stack = isinstance(weight, ExpertStack)
        has_blocks_along_inputs = (
            not is_stack or _is_held_across(weight) == reader.stored.is_transposed
        )
        if not (has_blocks_along_inputs and all(map(reader.has_rows, shapes))):
            return None
        device, dtype = self._form(weight)
        parts = [
            reader.rows(key, shape).map(lambda t: t.to(device)) for key, shape in shapes.items()
        ]
        if len({part.format for part in parts}) > 1:
            return None
        rows = formats.joined(parts)
        # A checkpoint may give an expert's gate and up a scale each.
        cuts = (1, 2) if is_stack and rows.shape[-2] % 2 == 0 else (1,)
        cut = next((cut for cut in cuts if rows.cut(cut).is_regular()), None)
        if cut is None and rows.format == "nvfp4":
            raise reader.fault(first, "is joined from parts with different global scales")
        matrices = formats.held_matrices(rows.cut(cut or 1), dtype)
        return QuantizedStack.from_matrices(matrices, parts=cut or 1) if is_stack else matrices[0]

    def warn_if_widened(self, weight: Weight) -> None:
        if any(map(self._reader.is_quantized, shapes_of(weight))):
            kind = type(weight.layer).__name__
            warnings.warn(
                f"a {kind} cannot hold its weight as the checkpoint quantizes it, and gets its "
                "values in high precision; pass a recipe to pack them anew",
                stacklevel=5,
            )

    def _matrix(self, weight: Weight) -> Tensor:
        """Reads `matrix()` in high precision, on the host."""
        is_across, parts = _is_held_across(weight), []
        is_conv1d = is_across and isinstance(weight, WeightGemm)
        for key, (*stack, rows, cols) in shapes_of(weight).items():
            shape = (*stack, cols, rows) if is_across else (*stack, rows, cols)
            part = self._values(self._ties.get(key, [key]), shape, weight.matrix(), is_conv1d)
            parts.append(part.mT if is_across else part)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _checked(self, weight: Weight, stored: Tensor) -> Tensor:
        """Moves a matrix to its device and dtype. A cast would hide a value that is not finite."""
        device, dtype = self._form(weight)
        values = stored.to(device).to(dtype).contiguous()
        if not amax_of([values]).isfinite():
            raise self._reader.nonfinite(next(iter(shapes_of(weight))), dtype)
        return values

    def packed(
        self, group: list[Weight], spec: CastSpec, moments: dict[str, InputMoments] | None
    ) -> list[QuantizedTensor]:
        """Quantizes one stack of experts, or GEMMs' weights that share their tensor scale.

        Without `moments` they are cast. With them, or an empty dict, they are rounded accurately.
        """

        def pack(weight: Weight, values: Tensor, amax: float | None) -> QuantizedTensor:
            if moments is None:
                row = packing.row_copy(values, spec, amax)
                row = row.with_options_of(NVFP4) if spec.searched else row  # for weight-only GEMMs
            else:
                row = accurate_copy(values, spec, amax, moments.get(weight.name))
            made: QuantizedTensor = kind.from_copies(
                Quantized(row, None), values.shape, values.dtype
            )
            return made

        kind, first = TENSOR_CLASSES[spec.format], group[0]
        if isinstance(first, ExpertStack):
            parts = packing.parts_for(first, spec)
            matrices = [
                pack(first, self._checked(first, part), None)
                for expert in self._matrix(first)
                for part in expert.chunk(parts)
            ]
            return [QuantizedStack.from_matrices(matrices, parts=parts)]
        values = [self._checked(weight, self._matrix(weight)) for weight in group]
        amax = float(amax_of(values)) if len(group) > 1 else None
        return [pack(weight, matrix, amax) for weight, matrix in zip(group, values, strict=True)]
