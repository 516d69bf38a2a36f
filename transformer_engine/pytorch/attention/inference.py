"""The KV cache for generation."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_choice, check_count, refuse
from transformer_engine.common.spec import ceil_div
from transformer_engine.pytorch.attention.options import FORMATS
from transformer_engine.pytorch.attention.page_table import PageTable
from transformer_engine.pytorch.attention.rope import angles_at, check_angles, positions_of
from transformer_engine.pytorch.functional.attention import attention, autocast_to
from transformer_engine.pytorch.functional.attention_checks import check_qkv
from transformer_engine.pytorch.module.base import resolve_device
from transformer_engine.pytorch.state.situation import is_capturing


def _optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else check_count(name, value, 1)


class InferenceParams:
    """Keys and values of earlier tokens, for every layer of a model.

    Call `pre_step` before each pass through the model, and give this object to every layer.

    Args:
        max_batch_size, max_sequence_length: the room in each layer's cache.
        num_heads_kv, head_dim_k, head_dim_v, dtype: what the layers must bring; anything if None.
        is_paged, page_size, total_num_pages: sequences take pages of `page_size` tokens as they
            grow, from a pool of `total_num_pages`. With None the pool can never run out.
        max_ctx_len: the most tokens that one sequence adds in one step.
        qkv_format: changes nothing; each layer states its own.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: object = None,
    ) -> None:
        refuse("InferenceParams", custom_cache_manager=(custom_cache_manager, None))
        if not is_paged:
            refuse(
                "a cache without is_paged",
                total_num_pages=(total_num_pages, None),
                page_size=(page_size, None),
            )
        check_choice("qkv_format", qkv_format, FORMATS)
        self.max_batch_size = check_count("max_batch_size", max_batch_size, 1)
        self.max_sequence_length = check_count("max_sequence_length", max_sequence_length, 1)
        self.num_heads_kv = _optional_count("num_heads_kv", num_heads_kv)
        self.head_dim_k = _optional_count("head_dim_k", head_dim_k)
        self.head_dim_v = _optional_count("head_dim_v", head_dim_v) or self.head_dim_k
        self.max_ctx_len = _optional_count("max_ctx_len", max_ctx_len)
        self.dtype, self.qkv_format = dtype, qkv_format
        self.is_paged, room = bool(is_paged), (self.max_batch_size, self.max_sequence_length)
        self._pages = PageTable(*room, page_size, total_num_pages) if is_paged else None
        self.sequences: dict[Hashable, int] = {}  # each one's length, with this step's tokens
        self._added: list[int] = []
        self._owners: dict[int, int] = {}  # the module that used each layer number in this step
        self._caches: dict[Hashable, tuple[Tensor, Tensor]] = {}
        # The tokens before this step and in it, [2, max_batch_size]. They are updated in place,
        # so that a captured graph follows.
        self._counts: dict[torch.device, Tensor] = {}

    def reset(self) -> None:
        """Forgets every sequence, and keeps the memory."""
        self.sequences, self._added = {}, []

    def allocate_memory(self, layer_number: int) -> None:
        """Makes a layer's cache now, on the default device, and not at its first use."""
        heads, width, dtype = self.num_heads_kv, self.head_dim_k, self.dtype
        if heads is None or width is None or dtype is None:
            raise ValueError("allocate_memory needs num_heads_kv, head_dim_k and dtype")
        k = torch.empty(0, 0, heads, width, dtype=dtype, device=resolve_device(None))
        self._cache_for(layer_number, k, k.new_empty(0, 0, heads, self.head_dim_v or width))

    def pre_step(self, step_dict: Mapping[Hashable, int]) -> None:
        """Says how many tokens each sequence adds, in the batch's order. The others have ended."""
        if not isinstance(step_dict, Mapping):
            raise TypeError(f"step_dict must map sequences to token counts, not be {step_dict!r}")
        if not 0 < len(step_dict) <= self.max_batch_size:
            raise ValueError(
                f"step_dict has {len(step_dict)} sequences; expected 1 to "
                f"max_batch_size={self.max_batch_size}"
            )
        added = [check_count(f"step_dict[{name!r}]", n) for name, n in step_dict.items()]
        totals = {
            name: self.sequences.get(name, 0) + n for name, n in zip(step_dict, added, strict=True)
        }
        for name, limit, found in (
            ("max_sequence_length", self.max_sequence_length, max(totals.values())),
            ("max_ctx_len", self.max_ctx_len, max(added)),
        ):
            if limit is not None and found > limit:
                raise ValueError(f"step_dict needs {found} tokens, which is above {name}={limit}")
        if self._pages is None:
            self._move_rows(list(totals))
        else:
            self._pages.assign(totals)
        self.sequences, self._added, self._owners = totals, added, {}
        with torch.inference_mode():
            for counts in self._counts.values():
                counts.copy_(self._host_counts())

    def get_seqlens_pre_step(self) -> Tensor:
        """Each sequence's length before this step, on the CPU."""
        return self._host_counts()[0, : len(self._added)]

    def _host_counts(self) -> Tensor:
        before = [n - added for n, added in zip(self.sequences.values(), self._added, strict=True)]
        idle = [0] * (self.max_batch_size - len(before))
        return torch.tensor([before + idle, self._added + idle], dtype=torch.int32, device="cpu")

    @torch.inference_mode()
    def _move_rows(self, names: list[Hashable]) -> None:
        """Keeps sequence i of the batch in row i of the caches."""
        rows = {name: row for row, name in enumerate(self.sequences)}
        targets = [row for row, name in enumerate(names) if rows.get(name, row) != row]
        if targets:
            sources, used = [rows[names[row]] for row in targets], max(self.sequences.values())
            for k, v in self._caches.values():
                k[targets, :used], v[targets, :used] = k[sources, :used], v[sources, :used]

    def _counts_for(self, x: Tensor, qkv_format: str) -> tuple[Tensor, Tensor]:
        """For each sequence of the input x, the tokens before this step and in it."""
        if x.device not in self._counts:
            self._counts[x.device] = self._host_counts().to(x.device)
        if not torch.compiler.is_compiling():
            self._check_step(x, qkv_format)
        batch = len(self._added) if qkv_format == "thd" else x.shape[qkv_format.index("b")]
        counts = self._counts[x.device]
        return counts[0, :batch], counts[1, :batch]

    def _check_step(self, x: Tensor, qkv_format: str) -> None:
        if not self._added:
            raise RuntimeError("call inference_params.pre_step before each pass through the model")
        sizes = dict(zip(qkv_format, x.shape, strict=False))
        if qkv_format == "thd":
            fits = sum(self._added) <= sizes["t"]
        else:
            fits = len(self._added) <= sizes["b"] <= self.max_batch_size
            fits = fits and max(self._added) <= sizes["s"]
        if not fits:
            raise ValueError(
                f"the input is {list(x.shape)} as {qkv_format}, but pre_step announced "
                f"{self._added} tokens, and max_batch_size is {self.max_batch_size}"
            )

    def _cache_for(self, layer: Hashable, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        for name, wanted, found in (
            ("num_heads_kv", self.num_heads_kv, k.shape[2]),
            ("head_dim_k", self.head_dim_k, k.shape[3]),
            ("head_dim_v", self.head_dim_v, v.shape[3]),
            ("dtype", self.dtype, k.dtype),
        ):
            if wanted is not None and wanted != found:
                raise ValueError(f"inference_params has {name}={wanted}, but the layer has {found}")
        if layer not in self._caches:
            room = self.max_batch_size, self.max_sequence_length + 1  # padding goes to the last
            if self._pages is not None:
                room = self._pages.count + 1, self._pages.size
            self._caches[layer] = _zeros(room, k), _zeros(room, v)
        for cache, new in zip(self._caches[layer], (k, v), strict=True):
            same_kind = cache.dtype == new.dtype and cache.device == new.device
            if not same_kind or cache.shape[2:] != new.shape[2:]:
                raise ValueError(
                    f"the cache of layer {layer} holds {cache.dtype} {list(cache.shape[2:])} on "
                    f"{cache.device}, not {new.dtype} {list(new.shape[2:])} on {new.device}"
                )
        return self._caches[layer]

    def claim(self, module: torch.nn.Module, layer_number: int | None) -> Hashable:
        """The name of the module's cache."""
        if layer_number is None:
            return id(module)
        if torch.compiler.is_compiling():
            return layer_number
        if self._owners.setdefault(layer_number, id(module)) != id(module):
            raise ValueError(
                f"two layers have layer_number={layer_number}, and would overwrite each other's "
                "cache in inference_params; number them apart, or not at all"
            )
        return layer_number

    def angles_for(self, x: Tensor, freqs: Tensor, qkv_format: str) -> Tensor:
        """The angles of this step's tokens, by their places in their sequences."""
        check_angles("rotary_pos_emb", freqs, x)
        before, added = self._counts_for(x, qkv_format)
        if not _is_replayed(x) and (needed := max(self.sequences.values())) > freqs.shape[0]:
            raise ValueError(
                f"rotary_pos_emb has {freqs.shape[0]} positions, but a sequence has {needed} tokens"
            )
        edges = torch.nn.functional.pad(added.cumsum(0), (1, 0)) if qkv_format == "thd" else None
        return angles_at(freqs, positions_of(x, qkv_format, before, edges))

    @torch.no_grad()
    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, packed: bool, **options: Any
    ) -> Tensor:
        """Appends k and v, as bshd or thd, to the layer's cache, and attends to all of it."""
        q, k, v = autocast_to(q), autocast_to(k), autocast_to(v)
        check_qkv(q, k, v, packed)
        if q.shape[-3] != k.shape[-3]:
            raise ValueError("with inference_params, query and key must hold the same new tokens")
        before, added = self._counts_for(q, "thd" if packed else "bshd")
        if not packed:
            return self._attend(layer, q, k, v, before, added, options)
        # Each sequence gets a row, and its results go back to its tokens.
        tokens = q.shape[0]
        longest = min(self.max_ctx_len or tokens, tokens) if _is_replayed(q) else max(self._added)
        steps = torch.arange(longest, device=q.device)
        index = ((added.cumsum(0) - added)[:, None] + steps).where(steps < added[:, None], tokens)
        known = index.clamp(max=tokens - 1)
        rows = self._attend(layer, q[known], k[known], v[known], before, added, options)
        return rows.new_zeros(tokens + 1, *rows.shape[2:]).index_put_((index,), rows)[:tokens]

    def _attend(
        self,
        layer: Hashable,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        before: Tensor,
        added: Tensor,
        options: dict[str, Any],
    ) -> Tensor:
        batch, length = q.shape[:2]
        keys, values = self._cache_for(layer, k, v)
        pages, end = self._pages, None if _is_replayed(q) else max(self.sequences.values())
        alike = end and self._added == [length] * batch and min(self.sequences.values()) == end
        if end and alike and pages is None:
            keys[:batch, end - length : end], values[:batch, end - length : end] = k, v
            return attention(q, keys[:batch, :end], values[:batch, :end], **options)[0]
        steps = torch.arange(length, device=q.device)
        positions, real = before[:, None] + steps, steps < added[:, None]
        if pages is None:
            rows = torch.arange(batch, device=q.device)[:, None]
            place = rows, positions.where(real, self.max_sequence_length)
        else:
            place = pages.locate(positions, real)
        keys[place], values[place] = k, v
        if pages is not None:
            used = None if end is None else ceil_div(end, pages.size)
            options = options | {"page_table": pages.on(q.device)[:batch, :used]}
        else:
            used = end if q.is_cpu else None  # a GPU skips the unused room, and might copy a slice
            keys, values = keys[:batch, :used], values[:batch, :used]
        return attention(q, keys, values, lengths_q=added, lengths_kv=before + added, **options)[0]


def check_cache(inference_params: object) -> None:
    if inference_params is not None and not isinstance(inference_params, InferenceParams):
        raise TypeError(f"inference_params must be an InferenceParams, not {inference_params!r}")


def _zeros(room: tuple[int, int], like: Tensor) -> Tensor:
    """Memory that can be written in inference mode and out of it."""
    compiling = torch.compiler.is_compiling()
    with contextlib.nullcontext() if compiling else torch.inference_mode(False):
        return torch.zeros(*room, *like.shape[2:], dtype=like.dtype, device=like.device)


def _is_replayed(x: Tensor) -> bool:
    """Whether this call will stand for later steps, so that it may not use the host's lengths."""
    return torch.compiler.is_compiling() or is_capturing(x.device)
