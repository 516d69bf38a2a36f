"""Block lists as a table, with a cell for each pair of blocks. Any values are safe here."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.interface import BLOCK, Inputs, count_blocks

HIDDEN, WHOLE = -2, -1  # any other cell is the index of a pattern


def _entries(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """Returns for each list entry whether it is in use, its key block and its pattern."""
    counts, indices, chosen = inputs.block_counts, inputs.block_indices, inputs.pattern_indices
    assert counts is not None and indices is not None
    counted = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
    return counted, indices, torch.full_like(indices, WHOLE) if chosen is None else chosen


def _count_patterns(inputs: Inputs) -> int:
    return 0 if inputs.patterns is None else len(inputs.patterns)


def _ranges(inputs: Inputs, keys: int) -> Iterator[tuple[str, Tensor, Tensor, int, int]]:
    """Yields for each tensor of the lists its name, values, bad entries and allowed range."""
    counted, indices, chosen = _entries(inputs)
    assert inputs.block_counts is not None
    counts, width = inputs.block_counts[..., None], indices.shape[-1]
    yield "counts", counts, (counts < 0) | (counts > width), 0, width
    for name, values, low, high in (
        ("indices", indices, 0, count_blocks(keys) - 1),
        ("pattern_indices", chosen, WHOLE, _count_patterns(inputs) - 1),
    ):
        yield name, values, counted & ((values < low) | (values > high)), low, high


def check_entries(inputs: Inputs, keys: int) -> None:
    """Raises for a value that is out of range. This reads the values."""
    for name, values, wrong, low, high in _ranges(inputs, keys):
        if wrong.any():
            value = int(values[wrong][0])
            raise ValueError(f"blocks.{name} holds {value}; expected {low} to {high}")


def malformed_lists(inputs: Inputs, keys: int) -> Tensor:
    """Booleans [1 or b]: whether a sequence's lists hold a value that is out of range."""
    return torch.stack(
        [wrong.flatten(1).any(1) for _, _, wrong, _, _ in _ranges(inputs, keys)]
    ).any(0)


def block_table(inputs: Inputs) -> Tensor:
    """Returns the table, as int32 [1 or b, 1 or h, query blocks, key blocks]."""
    counted, indices, chosen = _entries(inputs)
    blocks, width = count_blocks(inputs.k.shape[1]), indices.shape[-1]
    valid = counted & (indices >= 0) & (indices < blocks)
    valid &= (chosen >= WHOLE) & (chosen < _count_patterns(inputs))
    entry = torch.arange(width, device=indices.device).where(valid, width)
    first_entry = entry.new_full((*indices.shape[:-1], blocks), width)
    first_entry.scatter_reduce_(-1, indices.where(valid, 0).long(), entry, "amin")
    return torch.nn.functional.pad(chosen, (0, 1), value=HIDDEN).gather(-1, first_entry)


def hidden_by_table(table: Tensor, patterns: Tensor | None, queries: slice, keys: slice) -> Tensor:
    """Returns a mask [1 or b, 1 or h, queries, keys], in which True hides."""
    rows = torch.arange(queries.start, queries.stop, device=table.device)
    cells = table[:, :, rows // BLOCK, keys.start // BLOCK : count_blocks(keys.stop)]
    hidden = (cells == HIDDEN)[..., None].expand(*cells.shape, BLOCK)
    if patterns is not None and len(patterns):
        words = patterns[cells.clamp(min=0), (rows % BLOCK)[:, None]]
        bits = words[..., None] >> torch.arange(32, device=table.device, dtype=torch.int32)
        hidden = hidden | ((bits.flatten(-2) & 1 == 0) & (cells >= 0)[..., None])
    return hidden.flatten(-2).narrow(-1, keys.start % BLOCK, keys.stop - keys.start)
