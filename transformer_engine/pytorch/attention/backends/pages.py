"""A paged cache in plain PyTorch: checks, copies for the back ends that need one, and writes."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.backends.indices import lengths_of
from transformer_engine.pytorch.attention.interface import ForwardBackend, Inputs


def _lengths(inputs: Inputs) -> Tensor:
    if inputs.lengths_kv is not None:
        return inputs.lengths_kv
    assert inputs.cu_seqlens_kv is not None
    return lengths_of(inputs.cu_seqlens_kv)


def _used(table: Tensor, size: int, lengths: Tensor) -> Tensor:
    """Marks the table's entries that hold tokens."""
    return torch.arange(table.shape[1], device=table.device) * size < lengths[:, None]


def check_pages(inputs: Inputs, longest: int) -> None:
    """Raises for a page or a length that is out of range. This reads the values."""
    table, (pages, size) = inputs.page_table, inputs.k.shape[:2]
    assert table is not None
    if inputs.cu_seqlens_kv is not None and (start := int(inputs.cu_seqlens_kv[0])):
        raise ValueError(f"cu_seqlens_kv starts at {start}; it must start at 0")
    lengths = _lengths(inputs).to(table.device)
    for what, values, high in (
        ("the page table (block_table) holds", table[_used(table, size, lengths)], pages - 1),
        ("a paged sequence has the length", lengths, longest),
    ):
        if (wrong := values[(values < 0) | (values > high)]).numel():
            raise ValueError(f"{what} {int(wrong[0])}; expected 0 to {high}")


def lengths_in_pages(pages: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    """Returns the lengths, with -1 for a sequence that lacks a page, which then gives NaN."""
    table, lengths = table.to(pages.device), lengths.to(pages.device)
    lacking = (table != table.clamp(0, len(pages) - 1)) & _used(table, pages.shape[1], lengths)
    return lengths.masked_fill(lacking.any(1), -1)


def gather_pages(pages: Tensor, table: Tensor) -> Tensor:
    """Copies each sequence's pages into one [b, capacity, h, d] tensor."""
    return pages[table.to(pages.device).clamp(0, len(pages) - 1)].flatten(1, 2)


def without_pages(inputs: Inputs) -> Inputs:
    """Returns the same call on a contiguous copy of the cache."""
    if inputs.page_table is None:
        return inputs
    k, v = (gather_pages(x, inputs.page_table) for x in (inputs.k, inputs.v))
    lengths = lengths_in_pages(inputs.k, inputs.page_table, _lengths(inputs))
    plain = {"lengths_kv": lengths, "page_table": None, "k": k, "v": v}
    if inputs.cu_seqlens_kv is not None:
        starts = torch.arange(len(k) + 1, dtype=torch.int32, device=k.device) * k.shape[1]
        plain |= {"k": k.flatten(0, 1), "v": v.flatten(0, 1), "cu_seqlens_kv": starts}
    # torch.compile cannot trace `_replace` before PyTorch 2.9.
    return Inputs(*[plain.get(name, x) for name, x in zip(Inputs._fields, inputs, strict=True)])  # type: ignore[arg-type]


def readable_by(backend: ForwardBackend, inputs: Inputs) -> Inputs:
    return inputs if getattr(backend, "READS_PAGES", False) else without_pages(inputs)


def append(
    caches: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor], lengths: Tensor, table: Tensor | None
) -> Tensor:
    """Writes [b, tokens, h, d] keys and values after `lengths`, and returns the new lengths.

    Without a table, sequence i has only page i. A sequence whose length is negative or leaves no
    space gets no token and the length -1, and a token whose page does not exist is not written.
    """
    (batch, tokens), (pages, size) = new[0].shape[:2], caches[0].shape[:2]
    if table is None:
        table = torch.arange(batch, device=lengths.device)[:, None]
    capacity = table.shape[1] * size
    fits = (lengths >= 0) & (lengths <= capacity - tokens)
    if batch and tokens and capacity and pages:
        steps = torch.arange(tokens, device=lengths.device)
        positions = (lengths[:, None] + steps).clamp(0, capacity - 1)
        page = table.gather(1, positions // size)
        writes = (fits[:, None] & (page >= 0) & (page < pages)).flatten()
        # No shape may depend on a value, so a token that is left out repeats the first one's write.
        # If all are left out, they put back what the cache holds.
        source = torch.arange(batch * tokens, device=lengths.device)
        source = source.where(writes, writes.int().argmax())
        slots = page.clamp(0, pages - 1).flatten()[source], positions.flatten()[source] % size
        for cache, x in zip(caches, new, strict=True):
            cache[slots] = x.flatten(0, 1)[source].where(writes.any(), cache[slots])
    return (lengths + tokens).where(fits, -1)
