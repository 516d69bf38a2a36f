"""Checks of attention's arguments. None of them reads values from a GPU."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_count
from transformer_engine.common.attention import MOST_ROWS, check_qkv_shapes
from transformer_engine.pytorch.runtime.operators import is_traced

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def check_tensor(name: str, x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor")
    return x


def check_qkv(q: Tensor, k: Tensor, v: Tensor, packed: bool, paged: bool = False) -> None:
    if not q.dtype == k.dtype == v.dtype or q.dtype not in _DTYPES:
        raise TypeError(
            f"query, key and value have dtypes {q.dtype}, {k.dtype} and {v.dtype}; expected one "
            "float type of 16 bits or more"
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"query, key and value are on {q.device}, {k.device} and {v.device}")
    check_qkv_shapes(q.shape, k.shape, v.shape, packed, paged)


def check_integers(name: str, x: object, device: torch.device) -> Tensor:
    """Returns x as int32. It may be on the device or on the CPU."""
    x = check_tensor(name, x)
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {x.dtype}; expected int32 or int64")
    if x.device != device and x.device.type != "cpu":
        raise ValueError(f"{name} is on {x.device}; expected {device} or the CPU")
    # Saturating keeps a huge value from wrapping around to a valid one.
    return x if x.dtype == torch.int32 else x.clamp(-MOST_ROWS, MOST_ROWS).int()


def check_indices(name: str, x: object, count: int | None, device: torch.device) -> Tensor:
    """Checks lengths or cu_seqlens. A `count` of None allows any number of entries but 0."""
    x = check_integers(name, x, device)
    if x.dim() != 1 or (x.shape[0] < 1 if count is None else x.shape[0] != count):
        wanted = "batch + 1" if count is None else count
        raise ValueError(f"{name} has shape {list(x.shape)}; expected [{wanted}]")
    return x


def check_table(name: str, x: object, batch: int, device: torch.device) -> Tensor:
    """Checks a page table."""
    x = check_integers(name, x, device)
    if x.dim() != 2 or x.shape[0] != batch:
        raise ValueError(f"{name} is {list(x.shape)}; expected [{batch}, pages]")
    return x


def check_range(name: str, indices: Tensor, end: int) -> None:
    """Raises unless 0 <= index < end. Only indices on the CPU are checked."""
    if indices.is_cpu and not is_traced(indices) and indices.numel():
        low, high = int(indices.min()), int(indices.max())
        if low < 0 or high >= end:
            raise ValueError(f"{name} range from {low} to {high}; expected 0 to {end - 1}")


def check_size(name: str, value: Any, minimum: int = 0) -> Any:
    """Like `check_count`, but does not make torch.compile specialize on a dynamic size."""
    if type(value) in (int, torch.SymInt) and value >= minimum:
        return value
    return check_count(name, value, minimum)


def check_longest(name: str, value: Any, rows: int) -> int:
    longest: int = rows if value is None else min(check_size(name, value), rows)
    return longest


def check_window(name: str, window: Any) -> tuple[int, int]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"{name} must be a pair (left, right), not {window!r}")
    left, right = check_size(name, window[0], -1), check_size(name, window[1], -1)
    return min(left, MOST_ROWS), min(right, MOST_ROWS)


def check_finite(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Returns a finite number with low <= number < high, as a float."""
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not low <= number < high or number == -math.inf:
        raise ValueError(f"{name} is {value}; expected a finite number in [{low}, {high})")
    return number


def check_extra(name: str, x: object, dtype: str, shape: tuple[int, ...], q: Tensor) -> Tensor:
    """Checks that a "bool" or "float" tensor broadcasts to `shape`, and adds its missing axes."""
    x = check_tensor(name, x)
    if not (x.dtype == torch.bool if dtype == "bool" else x.dtype in _DTYPES):
        raise TypeError(f"{name} has dtype {x.dtype}; expected {dtype}")
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device} but the query on {q.device}")
    missing = len(shape) - x.dim()
    if missing < 0 or any(n != 1 and n != m for n, m in zip(x.shape, shape[missing:], strict=True)):
        raise ValueError(f"{name} is {list(x.shape)}, which does not broadcast to {list(shape)}")
    return x[(None,) * missing] if missing else x
