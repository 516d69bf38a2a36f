"""Converts FlexAttention's BlockMask to a block table and its patterns."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.backends.block_table import HIDDEN, WHOLE
from transformer_engine.pytorch.attention.interface import BLOCK

_BLOCKS_AT_ONCE = 256  # that mask_mod is asked about; each of its int64 temporaries takes 32 MB
_PATTERN_BYTES = BLOCK * BLOCK // 8


def _as_matrix(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Converts FlexAttention's lists to booleans [b, h, its query blocks, its key blocks]."""
    counted = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
    if (wrong := indices[counted & ((indices < 0) | (indices >= columns))]).numel():
        raise ValueError(f"block_mask lists the block {int(wrong[0])}; expected 0 to {columns - 1}")
    matrix = counted.new_zeros((*counts.shape, columns + 1))
    matrix.scatter_(-1, indices.where(counted, columns).long(), True)
    return matrix[(None,) * (4 - matrix.dim())][..., :columns]


def _any_in_our_blocks(matrix: Tensor, block_mask: Any) -> Tensor:
    """Marks the 128 x 128 blocks that overlap a FlexAttention block that is set in `matrix`."""
    for length, size in zip(block_mask.seq_lengths, block_mask.BLOCK_SIZE, strict=True):
        first = torch.arange(0, length, BLOCK, device=matrix.device)
        last = (first + BLOCK).clamp(max=length) - 1
        before = torch.nn.functional.pad(matrix.mT.cumsum(-1, dtype=torch.int32), (1, 0))
        matrix = before[..., last // size + 1] > before[..., first // size]
    return matrix


def _evaluate(block_mask: Any, full: Tensor, partial: Tensor, places: Tensor) -> Tensor:
    """Evaluates the patterns, as int32 [n, 512], at `places`: (b, h, query block, key block)."""
    from torch.nn.attention.flex_attention import create_mask

    device = places.device
    b, h, *blocks = places.unbind(1)
    # Past the end the last position repeats, since mask_mod may index with it.
    rows, cols = (
        (block[:, None] * BLOCK + torch.arange(BLOCK, device=device)).clamp(max=length - 1)
        for block, length in zip(blocks, block_mask.seq_lengths, strict=True)
    )

    def in_block(n: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Any:
        return block_mask.mask_mod(b[n], h[n], rows[n][i], cols[n][j])

    allowed = create_mask(in_block, len(places), 1, BLOCK, BLOCK, device)[:, 0]
    theirs = (
        b[:, None, None],
        h[:, None, None],
        rows[:, :, None] // block_mask.BLOCK_SIZE[0],
        cols[:, None, :] // block_mask.BLOCK_SIZE[1],
    )
    seen = (full[theirs] | (partial[theirs] & allowed)).view(len(places), -1, 32)
    shifts = torch.arange(32, device=device, dtype=torch.int32)
    return (seen.int() << shifts).sum(-1, dtype=torch.int32)


def table_of_block_mask(block_mask: Any, batch: int, heads: int) -> tuple[Tensor, Tensor]:
    """Returns a table as in `backends/block_table.py`, and its deduplicated patterns."""
    from torch.nn.attention.flex_attention import noop_mask

    columns = -(-block_mask.seq_lengths[1] // block_mask.BLOCK_SIZE[1])
    partial = _as_matrix(block_mask.kv_num_blocks, block_mask.kv_indices, columns)
    full = partial & (block_mask.mask_mod is noop_mask)
    if block_mask.full_kv_indices is not None:
        full = full | _as_matrix(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns)
    shape = torch.broadcast_shapes(full.shape, (batch, heads, 1, 1))
    full, partial = full.expand(shape), partial.expand(shape)

    met = _any_in_our_blocks(full | partial, block_mask)
    table = torch.where(met, WHOLE, HIDDEN).int().contiguous()
    doubtful = met & _any_in_our_blocks(~full, block_mask)
    known = {b"\x00" * _PATTERN_BYTES: HIDDEN, b"\xff" * _PATTERN_BYTES: WHOLE}
    for places in doubtful.nonzero().split(_BLOCKS_AT_ONCE) if doubtful.any() else ():
        words = _evaluate(block_mask, full, partial, places).cpu().numpy()
        cells = [known.setdefault(row.tobytes(), len(known) - 2) for row in words]
        table[places.unbind(1)] = table.new_tensor(cells)
    patterns = torch.frombuffer(bytearray(b"".join(known)), dtype=torch.int32)
    return table, patterns.view(-1, BLOCK, BLOCK // 32)[2:].to(table.device, copy=True)
