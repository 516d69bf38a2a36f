"""Compiles the kernels from a fixed signature, not from the arguments of a call.

A new shape therefore never recompiles, a launch skips Triton's inspection of each argument, and a
machine without a GPU can build the same binaries that users run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from transformer_engine.pytorch.attention.backends.triton import kernels
from transformer_engine.pytorch.attention.backends.triton.arguments import (
    Axis,
    Band,
    Lists,
    Strided,
    Work,
)
from transformer_engine.pytorch.attention.backends.triton.tiles import Tiles
from transformer_engine.pytorch.runtime import torch_private

KERNELS = {name: getattr(kernels, f"attention_{name}") for name in ("forward", "dq", "dkv")}
_POINTERS = {torch.float16: "*fp16", torch.bfloat16: "*bf16"}
_AXIS = Axis("i32", "i32", "*i32", "*i32", "i32", "i32")
_PLAIN = {
    "queries": _AXIS,
    "keys": _AXIS,
    "lists": Lists("*i32", "*i32", "i32", "i32", "i32"),
    "band": Band("i32", "i32", "i32"),
    "work": Work("i32", "i32", "i32", "i32"),
    "has_dlse": "i32",
    "group": "i32",
    "scale": "fp32",
}
_FP32_WIDTHS = {"lse": 1, "dlse": 1, "stats": 2}


def build(
    name: str, arch: str | int, dtype: torch.dtype, head_dim: int, tiles: Tiles, sparse: bool
) -> Any:
    """Compiles a kernel for an architecture. This needs no GPU."""
    kernel = KERNELS[name]
    constants = {"D": head_dim, "M": tiles.m, "N": tiles.n, "SPARSE": sparse}
    types = _PLAIN | dict.fromkeys(constants, "constexpr")
    hints = {}
    for index, argument in enumerate(kernel.arg_names):
        if argument in types:
            continue
        pointer = "*fp32" if argument in _FP32_WIDTHS else _POINTERS[dtype]
        types[argument] = Strided(pointer, "i64", "i32", "i64")
        # The address in bytes, and strides in elements. Without these, each load is one element.
        width = _FP32_WIDTHS.get(argument, 8)
        for field, multiple in enumerate((16 if width > 1 else 4, width, width, width)):
            hints[index, field] = [["tt.divisibility", multiple]]
    signature = {argument: types[argument] for argument in kernel.arg_names}
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "enable_fp_fusion": True}
    return triton.compile(
        ASTSource(kernel, signature, constants, hints),
        target=GPUTarget("hip", arch, 64) if isinstance(arch, str) else GPUTarget("cuda", arch, 32),
        options=options | dict(tiles.options),
    )


def launcher(kernel: Any, device: int) -> Callable[..., None]:
    """Loads a compiled kernel. Returns launch(programs, *arguments), for the current stream."""
    with torch.cuda.device(device):
        run = kernel.run
    # No profiler's hooks: `kernel[grid]` builds a report for them, and short calls wait for it.
    fixed = (kernel.function, kernel.packed_metadata, None, None, None)

    def launch(programs: int, *arguments: object) -> None:
        before = torch_private.cuda_exchange_device(device)
        try:
            run(programs, 1, 1, torch_private.cuda_current_raw_stream(device), *fixed, *arguments)
        finally:
            torch_private.cuda_maybe_exchange_device(before)

    return launch
