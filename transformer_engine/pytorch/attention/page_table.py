"""Which pages of a paged KV cache each sequence holds. All layers share the table."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_count
from transformer_engine.common.spec import ceil_div


class PageTable:
    """Row i lists the pages of sequence i of the batch. Page `count` is for padding."""

    def __init__(self, rows: int, longest: int, size: int | None, count: int | None) -> None:
        if size is None:
            raise ValueError("is_paged=True needs page_size")
        self.size = check_count("page_size", size, 1)
        self._shape = rows, ceil_div(longest, self.size)
        enough = self._shape[0] * self._shape[1]
        self.count = enough if count is None else check_count("total_num_pages", count, 1)
        self._free = list(range(self.count))
        self._held: dict[Hashable, list[int]] = {}
        self._tables: dict[torch.device, Tensor] = {}  # updated in place, for CUDA graphs

    def assign(self, lengths: Mapping[Hashable, int]) -> None:
        """Gives these sequences their pages and frees all others, or raises and changes nothing."""
        needs = {name: ceil_div(length, self.size) for name, length in lengths.items()}
        if (needed := sum(needs.values())) > self.count:
            raise ValueError(
                f"step_dict needs {needed} pages, which is above total_num_pages={self.count}"
            )
        if list(needs.items()) == [(name, len(pages)) for name, pages in self._held.items()]:
            return
        for name, pages in self._held.items():
            self._free += pages[needs.get(name, 0) :]
        self._held = {name: self._held.get(name, [])[:need] for name, need in needs.items()}
        for name, pages in self._held.items():
            pages += [self._free.pop() for _ in range(needs[name] - len(pages))]
        with torch.inference_mode():
            for table in self._tables.values():
                table.copy_(self._on_host())

    def _on_host(self) -> Tensor:
        rows = [*self._held.values()] + [[]] * (self._shape[0] - len(self._held))
        full = [pages + [self.count] * (self._shape[1] - len(pages)) for pages in rows]
        return torch.tensor(full, dtype=torch.int32, device="cpu")

    def on(self, device: torch.device) -> Tensor:
        if device not in self._tables:
            self._tables[device] = self._on_host().to(device)
        return self._tables[device]

    def locate(self, sequences: Tensor, positions: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the page, and the row in it, for each position in a sequence."""
        entries = (positions // self.size).where(real, 0)
        pages = self.on(positions.device)[sequences, entries].where(real, self.count)
        return pages, positions % self.size
