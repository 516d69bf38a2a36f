"""Turns the features of heads in pairs, by tables of cosines and sines.

Eager code takes one pass of the core, which can also take a joint projection apart on its way.
Whatever must see each operation, such as the compiler, gets the formula in plain PyTorch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.backends.native.rotary import rotate_into
from transformer_engine.pytorch.quant import WIDE_DTYPES, native
from transformer_engine.pytorch.quant.routes import backend_for
from transformer_engine.pytorch.runtime.operators import is_traced
from transformer_engine.pytorch.runtime.torch_context import is_transforming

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


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


def _formula(t: Tensor, tables: Tables | None, interleaved: bool, transposed: bool) -> Tensor:
    if tables is None:
        return t
    cos, sin = (table.to(torch.promote_types(t.dtype, torch.float32)) for table in tables)
    width = cos.shape[-1]
    x = t.narrow(-1, 0, width)
    if transposed:
        turned = (x * cos - _quarter_turn(x * sin, interleaved)).to(t.dtype)
    else:
        turned = (x * cos + _quarter_turn(x, interleaved) * sin).to(t.dtype)
    return turned if width == t.shape[-1] else torch.cat([turned, t[..., width:]], -1)


def _pieces(x: Tensor, parts: Sequence[Part]) -> Sequence[Tensor]:
    return x.split_with_sizes([part.heads for part in parts], -2)


def _tables_in(parts: Sequence[Part]) -> list[Tensor]:
    return [table for part in parts for table in part.tables or ()]


def _by_formula(x: Tensor, parts: Sequence[Part], interleaved: bool) -> tuple[Tensor, ...]:
    return tuple(
        _formula(piece.flatten(-3, -2), part.tables, interleaved, False)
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


def _forward(x: Tensor, parts: Sequence[Part], interleaved: bool) -> tuple[Tensor, ...]:
    if not is_traced(x):
        return _by_core(x, parts, interleaved)
    # A dispatch mode is watching. It gets what the core would give: dense tensors, and no views.
    outputs = _by_formula(x, parts, interleaved)
    return tuple(y.clone(memory_format=torch.contiguous_format) for y in outputs)


def _backward(
    gradients: Sequence[Tensor], shape: torch.Size, parts: Sequence[Part], interleaved: bool
) -> Tensor:
    first = gradients[0]
    watched = torch.is_grad_enabled() or is_traced(first) or not _are_plain(gradients)
    if watched or not _core_takes(first, _tables_in(parts)):  # hooks may have changed the tables
        pieces = [
            _formula(dy, tables, interleaved, True).reshape(*shape[:-2], heads, shape[-1])
            for dy, (heads, tables) in zip(gradients, parts, strict=True)
        ]
        return torch.cat(pieces, -2)
    dx = first.new_empty(shape)
    for piece, part, gradient in zip(_pieces(dx, parts), parts, gradients, strict=True):
        _run(gradient.reshape(piece.shape), piece, part, interleaved, True)
    return dx


class _SplitAndRotate(torch.autograd.Function):
    """It saves the same with a dispatch mode as without, since a checkpoint's passes may differ."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: Sequence[Part], interleaved: bool) -> Any:
        ctx.shape, ctx.heads, ctx.interleaved = x.shape, [part.heads for part in parts], interleaved
        ctx.save_for_backward(*[table for part in parts for table in part.tables or (None, None)])
        return _forward(x, parts, interleaved)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        saved = ctx.saved_tensors
        parts = [
            Part(heads, None if cos is None else (cos, sin))
            for heads, cos, sin in zip(ctx.heads, saved[::2], saved[1::2], strict=True)
        ]
        return _backward(gradients, ctx.shape, parts, ctx.interleaved), None, None


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether they are memory that the core can read, and nothing transforms them."""
    if torch.compiler.is_compiling() or is_transforming():
        return False
    return all(
        type(x) in (Tensor, torch.nn.Parameter)
        and torch._C._has_storage(x)  # batched gradients have none
        and not (x.is_meta or x._is_zerotensor())
        for x in tensors
    )


def _core_takes(x: Tensor, tables: Sequence[Tensor]) -> bool:
    if not _are_plain((x, *tables)) or any(t.requires_grad or t.device != x.device for t in tables):
        return False
    fits = x.dtype in WIDE_DTYPES and x.shape[-1] % 2 == 0
    return fits and backend_for(x.device).NAME == native.NAME


def split_and_rotate(x: Tensor, parts: Sequence[Part], interleaved: bool) -> Sequence[Tensor]:
    """x is [*tokens, groups, heads, features], with one or two axes of tokens.

    Each part becomes [*tokens, groups * its heads, features]. It is turned in FP32 or better, and
    rounded once. `interleaved` pairs are neighbours, and not i and i + width / 2.
    """
    tables = _tables_in(parts)
    if not tables or not _core_takes(x, tables):
        return _by_formula(x, parts, interleaved)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return _forward(x, parts, interleaved)
    outputs: Sequence[Tensor] = _SplitAndRotate.apply(x, parts, interleaved)
    return outputs


def rotate(t: Tensor, tables: Tables, interleaved: bool) -> Tensor:
    """t is [*tokens, heads, features]."""
    return split_and_rotate(t.unsqueeze(-3), [Part(t.shape[-2], tables)], interleaved)[0]
