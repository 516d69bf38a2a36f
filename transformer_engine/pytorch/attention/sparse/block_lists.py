"""The mask of block-sparse attention."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_count
from transformer_engine.pytorch.attention.backends.block_table import HIDDEN
from transformer_engine.pytorch.attention.checks import check_integers, check_tensor
from transformer_engine.pytorch.attention.interface import BLOCK, count_blocks
from transformer_engine.pytorch.attention.sparse.flex_masks import table_of_block_mask

MOST_SPARSE = 2**20  # rows of a sequence, entries of a list, and patterns


class BlockLists(NamedTuple):
    """For each block of 128 queries, the blocks of 128 keys that it sees.

    A list may be in any order, and of the entries that repeat a block the first counts. Causal
    masks, windows and lengths apply on top.
    """

    counts: Tensor  # [1 or b, 1 or h, query blocks]: how many of a list's first entries count
    indices: Tensor  # [1 or b, 1 or h, query blocks, width]
    pattern_indices: Tensor | None = None  # like indices; -1 for a block that is seen whole
    # int32 [n, 128, 4]: a block's query i sees its key j if bit j % 32 of [n, i, j // 32] is set
    patterns: Tensor | None = None

    @classmethod
    def from_matrix(cls, seen: Tensor) -> BlockLists:
        """From booleans [b, h, query blocks, key blocks], where True is seen.

        The leading axes may be 1 or missing. This does not wait for the GPU.
        """
        if check_tensor("seen", seen).dtype != torch.bool:
            raise TypeError(f"seen has dtype {seen.dtype}; expected bool")
        if not 2 <= seen.dim() <= 4:
            raise ValueError(f"seen is {list(seen.shape)}; expected 2 to 4 axes")
        seen = seen[(None,) * (4 - seen.dim())]
        order = seen.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
        return cls(seen.sum(-1, dtype=torch.int32), order.int())

    @classmethod
    def from_block_mask(cls, block_mask: Any, batch: int = 1, heads: int = 1) -> BlockLists:
        """From FlexAttention's BlockMask, of any block size, to the same elements.

        This calls `mask_mod` on the partial blocks and waits for the GPU, so keep the result. Give
        `batch` or `heads` if `mask_mod` reads an index along which the BlockMask is broadcast.
        """
        from torch.nn.attention.flex_attention import BlockMask

        if not isinstance(block_mask, BlockMask):
            raise TypeError(f"block_mask must be a BlockMask, not {type(block_mask).__name__}")
        sizes = check_count("batch", batch, 1), check_count("heads", heads, 1)
        own = (1, 1, *block_mask.shape)[-4:-2]
        if any(1 != given != size != 1 for given, size in zip(sizes, own, strict=True)):
            raise ValueError(f"batch and heads are {sizes}, but block_mask is {block_mask.shape}")
        table, patterns = table_of_block_mask(block_mask, *sizes)
        counts, indices, *_ = cls.from_matrix(table != HIDDEN)
        indices = indices[..., : int(counts.max())].contiguous()
        if len(patterns) == 0:
            return cls(counts, indices)
        return cls(counts, indices, table.gather(-1, indices.long()), patterns)

    def to(self, device: torch.device | str) -> BlockLists:
        return BlockLists._make([x if x is None else x.to(device) for x in self])


def check_sparse_size(name: str, size: int) -> None:
    if size > MOST_SPARSE:
        raise ValueError(f"{name} is {size}; with blocks the limit is {MOST_SPARSE}")


def _check_patterns(blocks: BlockLists, q: Tensor) -> tuple[Tensor, Tensor]:
    chosen = check_integers("blocks.pattern_indices", blocks.pattern_indices, q.device)
    if chosen.shape != blocks.indices.shape:
        raise ValueError(
            f"blocks.pattern_indices is {list(chosen.shape)}; expected the shape of "
            f"blocks.indices, {list(blocks.indices.shape)}"
        )
    patterns = check_tensor("blocks.patterns", blocks.patterns)
    if patterns.dtype != torch.int32:
        raise TypeError(f"blocks.patterns has dtype {patterns.dtype}; expected int32")
    if patterns.shape[1:] != (BLOCK, BLOCK // 32):
        raise ValueError(f"blocks.patterns is {list(patterns.shape)}; expected [n, 128, 4]")
    check_sparse_size("the number of blocks.patterns", patterns.shape[0])
    return chosen, patterns


def check_lists(blocks: BlockLists, q: Tensor, keys: int) -> BlockLists:
    """Checks the lists against [b, s, h, d] queries and `keys`, and returns them as int32."""
    check_sparse_size("the length", max(q.shape[1], keys))
    counts = check_integers("blocks.counts", blocks.counts, q.device)
    indices = check_integers("blocks.indices", blocks.indices, q.device)
    batch, heads, rows = q.shape[0], q.shape[2], count_blocks(q.shape[1])
    if (
        indices.dim() != 4
        or indices.shape[:3] != counts.shape
        or counts.shape[0] not in (1, batch)
        or counts.shape[1] not in (1, heads)
        or counts.shape[2] != rows
    ):
        raise ValueError(
            f"blocks.counts and blocks.indices are {list(counts.shape)} and {list(indices.shape)}; "
            f"expected [1 or {batch}, 1 or {heads}, {rows}], and the same with a width"
        )
    check_sparse_size("the width of blocks.indices", indices.shape[3])
    lists = BlockLists(counts, indices)
    if blocks.pattern_indices is not None or blocks.patterns is not None:
        lists = BlockLists(counts, indices, *_check_patterns(blocks, q))
    if any(x is not None and x.device != counts.device for x in lists):
        raise ValueError("the tensors of blocks are on different devices")
    if indices.shape[3] == 0:  # to the core, a width of 0 is dense attention
        return BlockLists(counts, indices.new_full((*counts.shape, 1), -1))
    return lists
