"""E4M3, E5M2, E2M1 and E8M0 codes, one to a byte, from and to FP32."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.spec import LARGEST

_FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_E2M1_GRID = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_SMALLEST_BITS = 0x00400000  # 2^-127, an FP32 subnormal


def _e2m1_magnitude(x: Tensor) -> Tensor:
    return x.abs().nan_to_num(nan=LARGEST["e2m1"]).clamp(max=LARGEST["e2m1"])


def _with_e2m1_sign(code: Tensor, x: Tensor) -> Tensor:
    return (code + 8 * (x.signbit() & ~x.isnan())).to(torch.uint8)


def encode(x: Tensor, element: str) -> Tensor:
    """Encodes x, rounding to nearest even and saturating. NaN gives 0x7F, or +6 in E2M1."""
    if element != "e2m1":
        clamped = x.clamp(-LARGEST[element], LARGEST[element])
        return clamped.to(_FP8_DTYPES[element]).view(torch.uint8).masked_fill(x.isnan(), 0x7F)
    magnitude = _e2m1_magnitude(x)
    code = torch.zeros_like(x, dtype=torch.uint8)
    for upper in range(1, len(_E2M1_GRID)):
        midpoint = (_E2M1_GRID[upper - 1] + _E2M1_GRID[upper]) / 2
        code += magnitude >= midpoint if upper % 2 == 0 else magnitude > midpoint
    return _with_e2m1_sign(code, x)


def encode_e2m1_stochastic(x: Tensor, random_bytes: Tensor) -> Tensor:
    """Rounds up when the random byte and the distance from the code below reach a whole step."""
    magnitude = _e2m1_magnitude(x)
    grid = x.new_tensor([*_E2M1_GRID, 8.0])
    below = torch.bucketize(magnitude.contiguous(), grid, right=True) - 1
    fraction = (magnitude - grid[below]) / (grid[below + 1] - grid[below])  # exact
    return _with_e2m1_sign(below + (fraction * 256 >= 256 - random_bytes.float()), x)


def decode(code: Tensor, element: str) -> Tensor:
    if element == "e2m1":
        return code.new_tensor([*_E2M1_GRID, *(-v for v in _E2M1_GRID)], dtype=torch.float32)[
            code.long()
        ]
    if element == "e8m0":
        bits = torch.where(code == 0, _E8M0_SMALLEST_BITS, code.int() << 23).int()
        return bits.view(torch.float32).masked_fill(code == 255, torch.nan)
    return code.view(_FP8_DTYPES[element]).float()


def encode_e8m0_up(x: Tensor) -> Tensor:
    """The smallest power of two that is not below x, saturating. x is a magnitude, not NaN."""
    bits = x.view(torch.int32)
    code = (bits >> 23) + (bits & 0x7FFFFF != 0)
    return code.masked_fill(bits <= _E8M0_SMALLEST_BITS, 0).clamp(max=254).to(torch.uint8)
