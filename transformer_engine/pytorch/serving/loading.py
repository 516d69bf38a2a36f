"""te.load. It reads and checks everything first, and only then changes the model."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from transformer_engine.common.arguments import first_of
from transformer_engine.pytorch.models.conversion import check_model
from transformer_engine.pytorch.models.weight_gemms import (
    WeightGemm,
    check_unsharded,
    gemms_of,
    qualified,
)
from transformer_engine.pytorch.module import converted
from transformer_engine.pytorch.module.base import resolve_device
from transformer_engine.pytorch.module.dense import DenseModule
from transformer_engine.pytorch.module.projection import Projection
from transformer_engine.pytorch.module.tensor_parallel import MarkedModule
from transformer_engine.pytorch.quant import HIGH_PRECISION_DTYPES, Quantized
from transformer_engine.pytorch.quantization import packed_spec
from transformer_engine.pytorch.serving import configs, huggingface
from transformer_engine.pytorch.serving.files import Note, Reader
from transformer_engine.pytorch.serving.folders import as_folder, current
from transformer_engine.pytorch.serving.layouts import FORMATS, Layout, check_range, from_stored
from transformer_engine.pytorch.serving.renamed import Renamed
from transformer_engine.pytorch.serving.slots import Slot, plain_slots, unwrapped, weight_keys
from transformer_engine.pytorch.tensor import TENSOR_CLASSES
from transformer_engine.pytorch.tensor.storage import check_high_precision

_Change = Callable[[], None]
# The scales of a server's quantized KV cache, which a model's own cache has no use for.
_CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale")
_FLOAT_MAX = torch.finfo(torch.float32).max


class _Part(NamedTuple):
    """One stored weight, as bytes."""

    codes: Tensor
    scales: Tensor
    format: str
    note: Note


class _Checkpoint:
    """Reads weights, and refuses those that contradict the config, the model or their format."""

    def __init__(self, reader: Renamed, layout: Layout, formats: set[str]) -> None:
        self.reader, self._layout, self._formats = reader, layout, formats

    def is_packed(self, weight: str) -> bool:
        keys = self._layout.keys(weight, "nvfp4")
        if any(key in self.reader for key in keys[:3] if key != weight):
            return True
        return weight in self.reader and self.reader.read(weight).element_size() == 1

    def _bytes(self, key: str, dtype: torch.dtype, shape: list[int]) -> Tensor:
        tensor = self.reader.read(key)
        if tensor.dtype != dtype or list(tensor.shape) != shape:
            problem = f"is {tensor.dtype} {list(tensor.shape)}; the model needs {dtype} {shape}"
            raise self.reader.fault(key, problem)
        return tensor.view(torch.uint8)

    def _format_of(self, weight: str) -> str:
        if len(self._formats) == 1:
            return next(iter(self._formats))
        scales = self.reader.read(self._layout.keys(weight, "nvfp4").scales)
        return "mxfp8" if scales.dtype == torch.uint8 else "nvfp4"

    def _amax(self, key: str, noted: float | None) -> float:
        stored = self.reader.read(key)
        if stored.numel() != 1 or stored.dtype not in HIGH_PRECISION_DTYPES:
            problem = f"is {stored.dtype} {list(stored.shape)}; expected one float"
            raise self.reader.fault(key, problem)
        scale = float(stored)
        is_scale = 0 < scale < math.inf or (scale == 0 and not self._layout.divides)
        if not is_scale or self._layout.amax(scale) > _FLOAT_MAX:
            raise self.reader.fault(key, f"is {scale}, which is not the scale of a finite tensor")
        # Where the two disagree, something has changed the tensor, and a server would follow it.
        if noted is not None and float(self._layout.global_scale(noted)) == scale:
            return noted
        return self._layout.amax(scale)

    def part(self, weight: str, rows: int, cols: int) -> _Part:
        name = self._format_of(weight)
        format, keys = FORMATS[name], self._layout.keys(weight, name)
        code_shape, scale_shape = format.shapes(weight, rows, cols)
        codes = self._bytes(keys.codes, format.code_dtype, code_shape)
        scales = self._bytes(keys.scales, format.scale_dtype, scale_shape)
        if scales.max() >= (0x7F if name == "nvfp4" else 0xFF):
            raise self.reader.fault(keys.scales, "holds NaN or a negative scale")
        if name == "mxfp8" and (codes & 0x7F).max() == 0x7F:
            raise self.reader.fault(keys.codes, "holds NaN")
        noted, square = self.reader.notes.get(weight, (None, False))
        amax = self._amax(keys.weight_global, noted) if name == "nvfp4" else None
        if keys.input_global in self.reader:
            self._amax(keys.input_global, None)  # only checked: our casts find each input's amax
        return _Part(codes, scales, name, Note(amax, square))


class _Target(NamedTuple):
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


def _packed_weight(checkpoint: _Checkpoint, gemm: WeightGemm, target: _Target) -> Parameter:
    old, keys = gemm.matrix(), list(weight_keys(gemm))
    parts = [
        checkpoint.part(key, rows, old.shape[1])
        for key, rows in zip(keys, gemm.parts.values(), strict=True)
    ]
    _, _, format, (amax, square) = parts[0]
    for key, part in zip(keys, parts, strict=True):
        if (part.format, part.note.amax) != (format, amax):
            problem = f"has another format or global scale than {keys[0]}, which it is joined to"
            raise checkpoint.reader.fault(key, problem)
    dtype, device = target.dtype_for(keys[0], old, True), target.device_for(old)
    check_high_precision(f"the dtype of {keys[0]}", dtype)
    codes = torch.cat([part.codes.to(device) for part in parts])
    scales = torch.cat([part.scales.to(device) for part in parts])
    spec = packed_spec(FORMATS[format].spec)._replace(square=square, keep_nonfinite=True)
    row = from_stored(codes, scales, amax, spec)
    weight = TENSOR_CLASSES[format].from_copies(Quantized(row, None), old.shape, dtype)
    return Parameter(weight, requires_grad=False)


def _set_weight(gemm: WeightGemm, weight: Parameter) -> None:
    if isinstance(gemm.layer, Projection):
        gemm.layer._set_matrix(weight)
    else:
        setattr(gemm.layer, next(iter(gemm.parts)), weight)


def _pack(checkpoint: _Checkpoint, gemm: WeightGemm, target: _Target) -> list[_Change]:
    changes = []
    if not isinstance(gemm.layer, DenseModule):
        if reason := converted.why_not(gemm.layer):
            key = qualified(gemm.path, "weight")
            raise checkpoint.reader.fault(key, f"is packed, but its layer cannot be: {reason}")
        changes.append(converted.prepare(gemm.layer, False))
    weight = _packed_weight(checkpoint, gemm, target)
    return [*changes, functools.partial(_set_weight, gemm, weight)]


def _fill(reader: Renamed, slots: list[Slot], target: _Target) -> list[_Change]:
    """One tensor for all the slots, so that ties stay."""
    old = slots[0].tensor
    key, *twins = [slot.key for slot in slots if slot.key in reader] or [slots[0].key]
    stored = reader.read(key)
    is_narrow = stored.element_size() == 1 and stored.dtype != old.dtype
    if (
        stored.shape != old.shape
        or is_narrow
        or stored.is_floating_point() != old.is_floating_point()
    ):
        problem = (
            f"is {stored.dtype} {list(stored.shape)}; the model needs {old.dtype} {list(old.shape)}"
        )
        raise reader.fault(key, problem)
    for twin in twins:
        if not torch.equal(reader.read(twin), stored):
            raise reader.fault(twin, f"differs from {key}, which the model ties it to")
    dtype = target.dtype_for(key, old, isinstance(old, Parameter))
    new = stored.to(target.device_for(old), dtype, copy=True, memory_format=torch.contiguous_format)
    check_range(key, stored, new)
    if isinstance(old, Parameter):
        new = Parameter(new, old.requires_grad)
    return [functools.partial(setattr, slot.module, slot.name, new) for slot in slots]


def _check_buffers(model: Module) -> None:
    for path, module in model.named_modules():
        for name in module._non_persistent_buffers_set:
            if getattr(module._buffers.get(name), "is_meta", False):
                raise ValueError(
                    f"the buffer {qualified(path, name)} is on the meta device, and checkpoints "
                    "do not hold it; give it values, or let te.load(folder) build the model"
                )


def _changes(
    model: Module, files: Reader, layout: Layout, formats: set[str], target: _Target
) -> list[_Change]:
    gemms = gemms_of(model)
    held = {slot.key for slots in plain_slots(model, []) for slot in slots}
    reader = Renamed(files, layout, model, held.union(*map(weight_keys, gemms)))
    checkpoint = _Checkpoint(reader, layout, formats)
    packed = [g for g in gemms if any(map(checkpoint.is_packed, weight_keys(g)))]
    changes = [change for gemm in packed for change in _pack(checkpoint, gemm, target)]
    for slots in plain_slots(model, packed):
        changes += _fill(reader, slots, target)
    if unread := sorted(key for key in files.unread if not key.endswith(_CACHE_SCALES)):
        raise files.fault(first_of(unread), "has no place in the model")
    if reader.rules is not None:
        # As after from_pretrained, the model is saved under the names that it was loaded from.
        changes.append(functools.partial(setattr, model, "_weight_conversions", reader.rules))
    return changes


def load(
    model: Module | str | os.PathLike[str],
    folder: str | os.PathLike[str] | None = None,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """Reads an NVFP4 or MXFP8 checkpoint, in either layout, and returns the model.

    `load(folder)` builds the Hugging Face model that the folder describes. `load(model, folder)`
    replaces the parameters of any model, which may be on the meta device; if it raises, nothing has
    changed. Quantized layers become ours, and hold their weights frozen and packed.

    Args:
        device: where the model's tensors are if None; for meta ones, the GPU if there is one.
        dtype: of the parameters and activations; the model's or the config's if None. What
            transformers keeps in FP32 stays so.
    """
    if folder is None and isinstance(model, Module):
        raise TypeError("folder is missing; call te.load(model, folder) or te.load(folder)")
    if folder is not None:
        check_model(model)
    path = current(as_folder(model if folder is None else folder))
    if not path.is_dir():
        raise FileNotFoundError(f"folder is {path}, which is not a folder on this machine")
    if dtype is not None:
        check_high_precision("dtype", dtype)
    place = None if device is None and folder is not None else resolve_device(device)

    with contextlib.ExitStack() as closing, torch.no_grad():
        layout, formats = configs.identify(path)
        files = Reader(path, closing)
        if not isinstance(model, Module):
            model = huggingface.empty_model(path, dtype)
            dtype = dtype or model.config.dtype  # type: ignore[assignment]
        check_unsharded(model)
        _check_buffers(model)
        inner = unwrapped(model)
        target = _Target(place, dtype, huggingface.kept_in_fp32(inner, dtype))
        for change in _changes(inner, files, layout, formats, target):
            change()
    for module in model.modules():
        if isinstance(module, MarkedModule):
            module.restore_marks()
    return model if place is None else model.to(place)
