"""Turns the features of heads in pairs, by tables of cosines and sines.

Eager code takes one pass of the core, which can also take a joint projection apart on its way.
Whatever must see each operation, such as the compiler, gets the formula in plain PyTorch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.pytorch.backends import native
from transformer_engine.pytorch.backends.native.rotary import rotate_into
from transformer_engine.pytorch.kernels import WIDE_DTYPES, is_traced
from transformer_engine.pytorch.kernels.routes import backend_for
from transformer_engine.pytorch.state.situation import is_transforming

# Cosines and sines, which broadcast to [*tokens, 1, width]. The first `width` features turn.
Tables = tuple[Tensor, Tensor]


class Part(NamedTuple):
    """So many of each group's heads, and their tables if they turn."""

    heads: int
    tables: Tables | None = None


def tables_of(angles: Tensor, dtype: torch.dtype) -> Tables:
    """For heads of this dtype."""
    angles = angles.to(torch.promote_types(dtype, torch.float32))
    return angles.cos(), angles.sin()


def _formula(t: Tensor, tables: Tables | None, interleaved: bool) -> Tensor:
    if tables is None:
        return t
    cos, sin = (table.to(torch.promote_types(t.dtype, torch.float32)) for table in tables)
    width = cos.shape[-1]
    x = t[..., :width]
    if interleaved:
        quarter_turn = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        quarter_turn = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
    turned = (x * cos + quarter_turn * sin).to(t.dtype)
    return turned if width == t.shape[-1] else torch.cat([turned, t[..., width:]], -1)


def _pieces(x: Tensor, parts: Sequence[Part]) -> Sequence[Tensor]:
    return x.split_with_sizes([part.heads for part in parts], -2)


def _by_formula(x: Tensor, parts: Sequence[Part], interleaved: bool) -> tuple[Tensor, ...]:
    return tuple(
        _formula(piece.flatten(-3, -2), part.tables, interleaved)
        for piece, part in zip(_pieces(x, parts), parts, strict=True)
    )


def _run(source: Tensor, target: Tensor, part: Part, interleaved: bool, transposed: bool) -> None:
    if source.stride(-1) != 1 or source.is_neg():
        source = source.clone(memory_format=torch.contiguous_format)
    if source.dim() == 4:  # one axis of tokens
        source, target = source[None], target[None]
    tables = None
    if part.tables is not None:
        cos, sin = (t.float().contiguous().expand(*source.shape[:2], 1, -1) for t in part.tables)
        tables = cos, sin
    rotate_into(source, target, tables, interleaved, transposed)


def _by_core(x: Tensor, parts: Sequence[Part], interleaved: bool) -> tuple[Tensor, ...]:
    outputs = []
    for piece, part in zip(_pieces(x, parts), parts, strict=True):
        *tokens, groups, heads, features = piece.shape
        outputs.append(x.new_empty(*tokens, groups * heads, features))
        _run(piece, outputs[-1].view(piece.shape), part, interleaved, False)
    return tuple(outputs)


class _SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: Sequence[Part], interleaved: bool) -> Any:
        ctx.shape, ctx.parts, ctx.interleaved = x.shape, parts, interleaved
        return _by_core(x, parts, interleaved)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        parts, interleaved = ctx.parts, ctx.interleaved
        if torch.is_grad_enabled() or is_transforming() or not all(map(_is_plain, gradients)):
            anywhere = gradients[0].new_zeros(ctx.shape)  # the function is linear
            pull_back = torch.func.vjp(lambda x: _by_formula(x, parts, interleaved), anywhere)[1]
            return pull_back(gradients)[0], None, None
        dx = gradients[0].new_empty(ctx.shape)
        for piece, part, gradient in zip(_pieces(dx, parts), parts, gradients, strict=True):
            _run(gradient.reshape(piece.shape), piece, part, interleaved, True)
        return dx, None, None


def _is_plain(x: Tensor) -> bool:
    return not (is_traced(x) or x._is_zerotensor())


def _core_takes(x: Tensor, tables: Sequence[Tensor]) -> bool:
    if not _is_plain(x) or is_transforming():
        return False
    if any(not _is_plain(t) or t.requires_grad or t.device != x.device for t in tables):
        return False
    fits = x.dtype in WIDE_DTYPES and x.shape[-1] % 2 == 0
    return fits and backend_for(x.device).NAME == native.NAME


def split_and_rotate(x: Tensor, parts: Sequence[Part], interleaved: bool) -> Sequence[Tensor]:
    """x is [*tokens, groups, heads, features], with one or two axes of tokens.

    Each part becomes [*tokens, groups * its heads, features]. It is turned in FP32 or better, and
    rounded once. `interleaved` pairs are neighbours, and not i and i + width / 2.
    """
    tables = [table for part in parts for table in part.tables or ()]
    if not tables or not _core_takes(x, tables):
        return _by_formula(x, parts, interleaved)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return _by_core(x, parts, interleaved)
    outputs: Sequence[Tensor] = _SplitAndRotate.apply(x, parts, interleaved)
    return outputs


def rotate(t: Tensor, tables: Tables, interleaved: bool) -> Tensor:
    """t is [*tokens, heads, features]."""
    return split_and_rotate(t.unsqueeze(-3), [Part(t.shape[-2], tables)], interleaved)[0]
