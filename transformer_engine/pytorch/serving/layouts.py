"""How compressed-tensors and ModelOpt store a quantized [N, K] weight.

Both keep unpadded codes, the even column in the low nibble, and unswizzled [N, K / block] scales.
They differ in their names, and in whether NVFP4's global scale divides or multiplies.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.spec import MXFP8_E4M3, NVFP4, NVFP4_RANGE, CastSpec, copy_shapes
from transformer_engine.pytorch.quant import Operand
from transformer_engine.pytorch.quant.reference.layouts import fit, swizzle, unswizzle


class Format(NamedTuple):
    spec: CastSpec
    code_dtype: torch.dtype
    scale_dtype: torch.dtype
    per_byte: int  # elements

    def shapes(self, name: str, rows: int, cols: int) -> tuple[list[int], list[int]]:
        """Returns the shapes of the codes and of the scales of the weight `name`."""
        block = self.spec.block
        if cols % block:
            raise ValueError(
                f"{name} has {cols} input features, but a checkpoint in {self.spec.format} needs "
                f"a multiple of {block}; leave that layer out with `skip`"
            )
        return [rows, cols // self.per_byte], [rows, cols // block]


FORMATS = {
    "nvfp4": Format(NVFP4, torch.uint8, torch.float8_e4m3fn, 2),
    "mxfp8": Format(MXFP8_E4M3, torch.float8_e4m3fn, torch.uint8, 1),
}


class Keys(NamedTuple):
    codes: str
    scales: str
    weight_global: str  # only in NVFP4
    input_global: str  # and this only after calibration


class Layout(NamedTuple):
    name: str
    nvfp4_suffixes: Keys
    divides: bool  # a global scale is [2688 / amax] if so, and else the scalar amax / 2688

    def keys(self, weight: str, format: str) -> Keys:
        """Returns the checkpoint keys that replace the key of a high-precision weight."""
        codes, scales, weight_global, input_global = self.nvfp4_suffixes
        before, _, after = weight.rpartition("weight")
        return Keys(
            weight + codes if format == "nvfp4" else weight,
            weight + scales,
            weight + weight_global,
            f"{before}input{after}{input_global}",
        )

    def global_scale(self, amax: float) -> Tensor:
        """Returns NVFP4's global scale. As in the cast, a tensor of zeros has the scale 1."""
        value = torch.tensor(amax or NVFP4_RANGE, dtype=torch.float32, device="cpu")
        full = torch.full_like(value, NVFP4_RANGE)
        if self.divides:
            return (full / value).clamp(max=torch.finfo(torch.float32).max).reshape(1)
        return value / full

    def amax(self, global_scale: float) -> float:
        return NVFP4_RANGE / global_scale if self.divides else NVFP4_RANGE * global_scale


COMPRESSED_TENSORS = Layout(
    "compressed-tensors", Keys("_packed", "_scale", "_global_scale", "_global_scale"), True
)
MODELOPT = Layout("modelopt", Keys("", "_scale", "_scale_2", "_scale"), False)
LAYOUTS = {layout.name: layout for layout in (COMPRESSED_TENSORS, MODELOPT)}


def check_range(key: str, before: Tensor, after: Tensor) -> None:
    """Raises if the cast of an unquantized tensor has overflowed."""
    if after.dtype != before.dtype and int(after.isinf().sum()) > int(before.isinf().sum()):
        raise ValueError(f"{key} holds values beyond the range of dtype={after.dtype}")


def to_stored(name: str, copy: Operand) -> tuple[Tensor, Tensor]:
    """The codes and scales of a row copy."""
    format = FORMATS[copy.spec.format]
    code_shape, scale_shape = format.shapes(name, copy.rows, copy.cols)
    scales = unswizzle(copy.scale) if copy.spec.layout == "gemm" else copy.scale
    codes, scales = fit(copy.data, *code_shape), fit(scales, *scale_shape)
    return codes.view(format.code_dtype), scales.view(format.scale_dtype)


def from_stored(codes: Tensor, scales: Tensor, amax: float | None, spec: CastSpec) -> Operand:
    """The row copy with these codes and scales, which come as bytes."""
    rows, cols = len(scales), scales.shape[1] * spec.block
    code_shape, scale_shape = copy_shapes(spec, rows, cols, False)
    codes, scales = fit(codes, *code_shape), fit(scales, *scale_shape)
    scales = swizzle(scales).contiguous() if spec.layout == "gemm" else scales
    held = None if amax is None else codes.new_tensor([amax], dtype=torch.float32)
    return Operand(codes, scales, held, spec, False, rows, cols)
