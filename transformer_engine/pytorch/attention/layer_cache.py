"""One layer's part of a KV cache: appending keys and values, and attending to them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from transformer_engine.common.spec import ceil_div
from transformer_engine.pytorch.attention.function import attention
from transformer_engine.pytorch.attention.page_table import PageTable

APPLIED_TWICE = (
    "a layer was called twice in one step of inference_params, and would overwrite its own keys "
    "and values. Give each application of a shared layer its own InferenceParams. To run a step "
    "again with other tokens, call repeat_step() first"
)


def _with_mask_of(keys: int, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options with their mask cut or padded to `keys` columns."""
    mask = options["mask"]
    if mask is None or mask.shape[3] == 1:
        return options
    return options | {"mask": pad(mask, (0, keys - mask.shape[3]))}


class LayerCache:
    """`keys` and `values` are [sequences, capacity + 1, h, d], or [pages + 1, page size, h, d].

    Padding tokens are written to the extra slot. `before`, `added` and `totals` count each
    sequence's tokens: before this step, in it, and together.
    """

    def __init__(self, keys: Tensor, values: Tensor, pages: PageTable | None) -> None:
        self.keys, self.values, self.pages = keys, values, pages

    def append(self, k: Tensor, v: Tensor, before: Tensor, added: Tensor, is_repeat: bool) -> None:
        """Writes bshd or thd tokens. A repeat must bring the same ones, which waits for the GPU."""
        steps = torch.arange(k.shape[-3], device=k.device)
        if k.dim() == 3:
            ends = added.cumsum(0)
            sequences = torch.bucketize(steps, ends[:-1], right=True)
            positions, real = steps + (before + added - ends)[sequences], steps < ends[-1]
        else:
            sequences = torch.arange(k.shape[0], device=k.device)[:, None]
            positions, real = before[:, None] + steps, steps < added[:, None]
        if self.pages is None:
            slots = sequences, positions.where(real, self.keys.shape[1] - 1)
        else:
            slots = self.pages.locate(sequences, positions, real)
        if not is_repeat:
            self.keys[slots], self.values[slots] = k, v
            return
        for cache, new in ((self.keys, k), (self.values, v)):
            if not torch.allclose(cache[slots][real], new[real], 0, 0, equal_nan=True):
                raise ValueError(APPLIED_TWICE)

    def append_and_attend_uniformly(
        self, q: Tensor, k: Tensor, v: Tensor, end: int, options: dict[str, Any]
    ) -> Tensor:
        """For unpaged bshd sequences without padding, which all have `end` tokens afterwards."""
        batch, length = q.shape[:2]
        keys, values = self.keys[:batch, :end], self.values[:batch, :end]
        keys[:, end - length :], values[:, end - length :] = k, v
        return attention(q, keys, values, **_with_mask_of(end, options))[0]

    def attend(
        self,
        q: Tensor,
        added: Tensor,
        totals: Tensor,
        end: int | None,
        options: dict[str, Any],
        sequences: Tensor | None = None,
    ) -> Tensor:
        """Attends with bshd queries of `sequences`, or of the first ones. `end` bounds `totals`."""
        keys, values = self.keys, self.values
        rows = slice(q.shape[0]) if sequences is None else sequences
        if self.pages is not None:
            used = None if end is None else ceil_div(end, self.pages.size)
            table = self.pages.on(q.device)[rows, :used]
            options = _with_mask_of(table.shape[1] * self.pages.size, options)
            options = options | {"page_table": table}
        else:
            # GPU kernels skip the unused slots anyway, and a slice might have to be copied.
            used = end if q.is_cpu or sequences is not None else None
            keys, values = keys[rows, :used], values[rows, :used]
            options = _with_mask_of(keys.shape[1], options)
        return attention(q, keys, values, lengths_q=added, lengths_kv=totals, **options)[0]

    def attend_packed(
        self, q: Tensor, added: Tensor, totals: Tensor, longest: int, options: dict[str, Any]
    ) -> Tensor:
        """Attends with thd queries, at most `longest` per sequence, without host-side lengths."""
        keys, values, batch = self.keys, self.values, added.shape[0]
        ragged: dict[str, Any] = {"cu_seqlens_q": pad(added.cumsum(0), (1, 0))}
        if self.pages is not None:
            ragged["cu_seqlens_kv"] = pad(totals.cumsum(0), (1, 0))
            ragged["page_table"] = self.pages.on(q.device)[:batch]
        else:
            capacity = keys.shape[1]
            keys, values = keys[:batch].flatten(0, 1), values[:batch].flatten(0, 1)
            ragged["cu_seqlens_kv"] = torch.arange(batch + 1, device=q.device) * capacity
            ragged |= {"lengths_kv": totals, "max_seqlen_kv": capacity}
        return attention(q, keys, values, max_seqlen_q=longest, **ragged, **options)[0]
