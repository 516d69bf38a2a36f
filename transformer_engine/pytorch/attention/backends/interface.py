"""What every attention back end takes and gives.

Shapes. q is [b, sq, h, d], k is [b, skv, h_kv, d] and v is [b, skv, h_kv, dv]; sbhd arrives as a
transposed view. Packed tensors have no batch axis: [tokens, heads, width]. Query head i uses KV
head i // (h // h_kv). No size is zero. The last axis has stride 1, and where a head's width is a
multiple of 16 bytes so is the address, and the positive stride of every axis longer than 1. The
same holds for `out` and `dout` in the backward pass.

The mask. Query i of a sequence stands at p = i, or at p = i + length_kv - length_q if
`bottom_right`, and sees the keys p - left <= j <= p + right of that sequence. With block lists it
sees only those of them that its block's list holds. A list may be in any order. Of the entries
that repeat a block the first counts.

Pages. Only a back end with `READS_PAGES = True` gets a page table; the others get a plain copy. k
and v are then [pages, page size, h_kv, width], even if q is packed, and key j of sequence i is in
page page_table[i, j // page size]. cu_seqlens_kv only gives the lengths.

Results. The log-sum-exp is the natural one of the scaled scores, contiguous [b, h, sq] or
[h, tokens]. A row that sees no key has output 0 and log-sum-exp -inf. So do rows outside every
sequence, whose inputs may hold anything, NaN included, and whose gradients are 0.

NaN or infinity in one sequence reaches no other, nor does it from a key that `mask` hides from all.

On a GPU the integer tensors may hold anything: clamp what you index with. The caller then turns the
results of malformed ones into NaN. A back end with `CHECKS_LENGTHS = True` does that itself for
lengths and pages.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from transformer_engine.common.attention import MOST_ROWS

UNBOUNDED = -1
FEW_QUERIES = 16  # up to this many a sequence count as a step of generation
BLOCK = 128  # the queries, and the keys, in a block of the block lists


class Problem(NamedTuple):
    """A call without its tensors. It is hashable, so whatever follows from it can be cached."""

    device: torch.device
    dtype: torch.dtype
    batch: int
    heads: int
    kv_heads: int
    max_q: int  # sq, or a bound on the longest packed sequence
    max_kv: int
    head_dim: int
    head_dim_v: int
    scale: float
    left: int = UNBOUNDED  # a bound that could hide nothing arrives as UNBOUNDED
    right: int = UNBOUNDED  # 0 is causal
    bottom_right: bool = False
    packed: bool = False  # cu_seqlens_q and cu_seqlens_kv are given
    padded: bool = False  # lengths_q or lengths_kv is given
    training: bool = False  # a backward pass may follow
    deterministic: bool = False  # that pass must give the same bits every time
    # Those in use, of: bias, bias_grad, mask, blocks, alibi, alibi_grad, softcap, dropout.
    extras: tuple[str, ...] = ()
    softcap: float = 0.0
    dropout: float = 0.0
    quantization: str = "none"  # or one of ATTENTION_QUANTIZATIONS, in a forward pass
    paged: bool = False  # the call has a page table, and counts as padded


class Inputs(NamedTuple):
    """The tensors of a call, all on one device. The int32 ones are contiguous."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None = None  # int32 [b + 1]: where each packed sequence starts
    cu_seqlens_kv: Tensor | None = None
    lengths_q: Tensor | None = None  # int32 [b]: how many of a sequence's first rows count
    lengths_kv: Tensor | None = None
    bias: Tensor | None = None  # 4-D, broadcast to [b, h, sq, skv]; added after scale and soft cap
    mask: Tensor | None = None  # the same shape; True hides
    alibi_slopes: Tensor | None = None  # FP32 [1 or b, h]: adds -slope * |p - j|
    rng: Tensor | None = None  # int64 [2]: dropout's seed, which forward may replace for backward
    block_counts: Tensor | None = None  # int32 [1 or b, 1 or h, query blocks]
    block_indices: Tensor | None = None  # int32, the same and [width], which is not 0
    pattern_indices: Tensor | None = None  # like block_indices; -1 is a block that is seen whole
    patterns: Tensor | None = None  # int32 [n, 128, 4], aligned; key j is bit j % 32 of [j // 32]
    page_table: Tensor | None = None  # int32 [b, pages]; see Pages above


class Gradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None
    dslopes: Tensor | None = None


class ForwardBackend(Protocol):
    """A module with these names. It allocates its results, and never waits for the GPU if fused."""

    NAME: str

    def why_not(self, problem: Problem) -> str | None:
        """The reason why it cannot serve the problem, if any. The answer is cached."""

    def forward(self, problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""


class AttentionBackend(ForwardBackend, Protocol):
    """All but the quantized back ends."""

    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        dlse: Tensor | None = None,
    ) -> Gradients:
        """dlse is the gradient of the log-sum-exp: contiguous like that, and 0 where it is -inf."""


def why_not_extras(problem: Problem, *allowed: str) -> str | None:
    lacking = [extra for extra in problem.extras if extra not in allowed]
    return f"it has no {' or '.join(lacking)}" if lacking else None


def count_blocks(rows: int) -> int:
    return (rows + BLOCK - 1) // BLOCK


def key_rows(inputs: Inputs) -> int:
    """The rows that cu_seqlens_kv and lengths_kv may reach. With pages only max_kv bounds them."""
    return inputs.k.shape[-3] if inputs.page_table is None else MOST_ROWS


def empty_rows(like: Tensor, width: int) -> Tensor:
    """A dense tensor of `like`'s rows and heads, sequence first in memory if `like` is.

    Outputs and gradients made this way need no copy, whatever the caller's format.
    """
    if like.dim() == 3:
        return like.new_empty((like.shape[0], like.shape[1], width))
    b, s, h, _ = like.shape
    row = h * width
    if b > 1 and s > 1 and like.stride(0) < like.stride(1):
        return like.new_empty_strided((b, s, h, width), (row, b * row, width, 1))
    return like.new_empty((b, s, h, width))


def empty_lse(q: Tensor) -> Tensor:
    """FP32, or FP64 beside FP64 inputs."""
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    return q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=dtype)


def empty_lists(q: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The counts and indices of chosen blocks, with room for the first and two on the diagonal."""
    shape = q.shape[0], q.shape[2], count_blocks(q.shape[1])
    counts = q.new_empty(shape, dtype=torch.int32)
    return counts, counts.new_empty((*shape, max(count, 3)))
