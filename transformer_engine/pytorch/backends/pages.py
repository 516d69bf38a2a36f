"""A paged cache, for the back ends that cannot read one in place."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.pytorch.backends.attention import ForwardBackend, Inputs


def _lengths(inputs: Inputs) -> Tensor:
    if inputs.lengths_kv is not None:
        return inputs.lengths_kv
    assert inputs.cu_seqlens_kv is not None
    return inputs.cu_seqlens_kv.diff()


def check_pages(inputs: Inputs, longest: int) -> None:
    """Raises for what a back end would clamp. This reads the values."""
    table, (pages, size) = inputs.page_table, inputs.k.shape[:2]
    assert table is not None
    lengths = _lengths(inputs).to(table.device)
    used = torch.arange(table.shape[1], device=table.device) * size < lengths[:, None]
    for what, values, high in (
        ("the page table (block_table) holds", table[used], pages - 1),
        ("a paged sequence has the length", lengths, longest),
    ):
        if (wrong := values[(values < 0) | (values > high)]).numel():
            raise ValueError(f"{what} {int(wrong[0])}; expected 0 to {high}")


def gather_pages(pages: Tensor, table: Tensor) -> Tensor:
    """A copy, as [b, room, h, d]."""
    return pages[table.to(pages.device).clamp(0, len(pages) - 1)].flatten(1, 2)


def without_pages(inputs: Inputs) -> Inputs:
    """The same call on a plain copy of the cache."""
    if inputs.page_table is None:
        return inputs
    k, v = (gather_pages(x, inputs.page_table) for x in (inputs.k, inputs.v))
    plain = {"lengths_kv": _lengths(inputs), "page_table": None, "k": k, "v": v}
    if inputs.cu_seqlens_kv is not None:
        starts = torch.arange(len(k) + 1, dtype=torch.int32, device=k.device) * k.shape[1]
        plain |= {"k": k.flatten(0, 1), "v": v.flatten(0, 1), "cu_seqlens_kv": starts}
    # torch.compile cannot trace `_replace` before PyTorch 2.9.
    return Inputs(*[plain.get(name, x) for name, x in zip(Inputs._fields, inputs, strict=True)])  # type: ignore[arg-type]


def readable_by(backend: ForwardBackend, inputs: Inputs) -> Inputs:
    return inputs if getattr(backend, "READS_PAGES", False) else without_pages(inputs)
