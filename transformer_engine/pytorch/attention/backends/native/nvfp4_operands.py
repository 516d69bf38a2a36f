"""Runs only the pre-pass of NVFP4 attention, and copies its results out of the workspace."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from transformer_engine.common.library import core
from transformer_engine.pytorch.attention.backends.native import fields
from transformer_engine.pytorch.attention.backends.native.attention import NVFP4
from transformer_engine.pytorch.attention.backends.reference.quantized.common import padded_width
from transformer_engine.pytorch.attention.backends.reference.quantized.nvfp4_operands import (
    TILE,
    Nvfp4Operands,
    Nvfp4Tiles,
    Smoothing,
)
from transformer_engine.pytorch.attention.interface import Inputs, Problem
from transformer_engine.pytorch.quant.native.fields import enter

# The bytes of a tile, as in quantized_attn.h.
_PANEL_CODES, _PANEL, _TAIL = 64 * 32, 64 * 36, 16


def _unpack(tiles: Tensor, transposed: bool) -> Nvfp4Tiles:
    """Splits the kernels' [b, h, tiles, bytes] into codes, scales and factors."""
    panels = torch.unflatten(tiles[..., :-_TAIL], -1, (-1, _PANEL))
    codes = torch.unflatten(panels[..., :_PANEL_CODES], -1, (2, 64, 16)).transpose(-3, -2)
    scales = torch.unflatten(panels[..., _PANEL_CODES:], -1, (64, 4))
    codes, scales = (
        x.flatten(-3, -2) if transposed else x.transpose(-3, -2).flatten(-2)
        for x in (codes.flatten(-2), scales)
    )
    return Nvfp4Tiles(codes.clone(), scales.clone(), tiles.view(torch.float32)[..., -4].clone())


def quantize(problem: Problem, inputs: Inputs) -> Nvfp4Operands:
    """For a problem of whole sequences that NVFP4 takes as "nvfp4_qk_pv"."""
    call = fields.problem(problem, inputs, NVFP4.family)
    size = core.quantized_attn_workspace_size(call, NVFP4.modes[problem.quantization])
    memory, address = fields.workspace(size, call[0])
    q, k, v = (fields.rows(x) for x in (inputs.q, inputs.k, inputs.v))
    parts = iter(core.nvfp4_attn_quantize(call, q, k, v, address, size, enter(call[0])))

    def take(dtype: torch.dtype, *sizes: int) -> Tensor:
        shape, start = (problem.batch, *sizes), next(parts) - memory.data_ptr()
        return memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def tiles(heads: int, rows: int, transposed: bool = False) -> Nvfp4Tiles:
        tile_bytes = width // 64 * _PANEL + _TAIL
        return _unpack(take(torch.uint8, heads, math.ceil(rows / TILE), tile_bytes), transposed)

    def terms(rows: int) -> Tensor:
        return take(torch.float32, heads, math.ceil(rows / TILE) * TILE)[..., :rows].clone()

    heads, kv_heads = problem.heads, problem.kv_heads
    width = padded_width(problem.head_dim, problem.head_dim_v)
    return Nvfp4Operands(
        tiles(heads, problem.max_q),
        tiles(kv_heads, problem.max_kv),
        tiles(kv_heads, problem.max_kv, transposed=True),
        Smoothing(*(take(torch.float32, n, 1, width).clone() for n in (heads, kv_heads, kv_heads))),
        terms(problem.max_q),
        terms(problem.max_kv),
        (problem.head_dim, problem.head_dim_v),
    )
