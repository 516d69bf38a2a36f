"""Applies an attention_mask on top of the mask type.

Megatron passes a full causal mask along with the "causal" type. Such a mask is redundant, and the
kernels that take no mask can run.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.backends.visibility import Visibility, hides_any
from transformer_engine.pytorch.attention.checks import check_extra, check_indices
from transformer_engine.pytorch.attention.context_parallel import ContextRanks, positions_on_rank
from transformer_engine.pytorch.attention.interface import Inputs, Problem
from transformer_engine.pytorch.attention.readings import can_read, read_once
from transformer_engine.pytorch.attention.sparse import mask_lists
from transformer_engine.pytorch.attention.sparse.top_k_blocks import TopKBlocks
from transformer_engine.pytorch.runtime import torch_private
from transformer_engine.pytorch.runtime.torch_context import is_capturing

# The layers whose latest mask was redundant. A graph's capture relies on its warm-up.
_HAD_REDUNDANT_MASK: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
_RAGGED = ("cu_seqlens_q", "cu_seqlens_kv", "lengths_q", "lengths_kv")


class MaskedCall(NamedTuple):
    """The arguments of a call that decide which keys a query sees."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor  # True hides
    options: dict[str, Any]  # of the attention function
    ranks: ContextRanks
    cu_seqlens: tuple[Tensor | None, ...]  # the caller's, from which the options' lengths come


def check_mask(mask: object, q: Tensor, k: Tensor, ranks: ContextRanks) -> Tensor:
    """Returns the mask as 4-D. Under context parallelism an axis may cover all ranks' tokens."""
    sizes = [q.shape[-3], k.shape[-3]]
    if ranks.size > 1 and isinstance(mask, Tensor):
        for axis in range(-min(mask.dim(), 2), 0):
            if mask.shape[axis] == sizes[axis] * ranks.size:
                sizes[axis] *= ranks.size
    batch = q.shape[0] if q.dim() == 4 else 1
    return check_extra("attention_mask", mask, "bool", (batch, q.shape[-2], *sizes), q)


def _visibility(call: MaskedCall) -> Visibility:
    """Returns which keys the queries of all ranks would see without the mask."""
    options, device = call.options, call.q.device
    q, k = (
        x.new_empty(()).expand(*x.shape[:-3], x.shape[-3] * call.ranks.size, 1, 1)
        for x in (call.q, call.k)
    )
    ragged = [
        None
        if (x := options.get(name)) is None
        else check_indices(name, x, None, device).to(device)
        for name in _RAGGED
    ]
    left, right = options["window"]
    batch = q.shape[0] if ragged[0] is None else ragged[0].shape[0] - 1
    sizes = batch, 1, 1, q.shape[-3], k.shape[-3], 1, 1
    window = left, 0 if options["causal"] else right, options["bottom_right"]
    problem = Problem(device, q.dtype, *sizes, 1.0, *window)
    return Visibility(problem, Inputs(q, k, k, *ragged))


def _own_tokens(x: Tensor, offsets: Tensor | None, ranks: ContextRanks) -> Tensor:
    """Returns the indices of this rank's tokens among the tokens of all ranks."""
    sequence, position = positions_on_rank(x, -3, offsets, ranks.size, ranks.rank)
    return position if offsets is None else position + offsets.to(x.device)[sequence]


def hides_more(call: MaskedCall) -> Tensor:
    """Whether the mask hides a key that its query would see otherwise, as a boolean on the GPU."""
    seen, mask, ranks = _visibility(call), call.mask, call.ranks
    first, end = seen.first, seen.end
    if ranks.size > 1 and mask.shape[2] != first.shape[1]:
        rows = _own_tokens(call.q, call.options.get("cu_seqlens_q"), ranks)
        first, end = first[:, rows], end[:, rows]
    if ranks.size > 1 and mask.shape[3] == call.k.shape[-3]:
        keys = _own_tokens(call.k, call.options.get("cu_seqlens_kv"), ranks)
        first, end = torch.searchsorted(keys, first), torch.searchsorted(keys, end)
    return hides_any(mask, first, end)


def _what_refuses_masks(call: MaskedCall) -> str | None:
    if call.ranks.groups:
        return "cp_group"
    if call.q.dim() == 3:
        return "qkv_format=thd"
    blocks = call.options["blocks"]
    if isinstance(blocks, TopKBlocks) and blocks.applies_to(call.q.shape[1], call.k.shape[1]):
        return "TopKBlocks"
    return None


def _refusal(owner: str) -> str:
    """The message has no quotation marks, because Inductor pastes it into generated code."""
    return (
        f"{owner} takes no attention_mask that hides more than attn_mask_type does; for padding "
        "or documents, give cu_seqlens_q and _kv"
    )


def _is_redundant(call: MaskedCall, layer: torch.nn.Module) -> bool:
    band = tuple(call.options[name] for name in ("causal", "window", "bottom_right"))
    settings = band, call.q.shape[:-2], call.k.shape[:-2], call.ranks.size, call.ranks.rank
    return read_once(layer, call.mask, call.cu_seqlens, settings, lambda: not hides_more(call))


def options_for_mask(call: MaskedCall, layer: torch.nn.Module) -> dict[str, Any]:
    """Returns the options that make `mask_lists.attend` apply the mask; {} if it is redundant.

    Compiled and captured code cannot read the mask, and serves later masks too. So it applies even
    a redundant mask, if a fused kernel can.
    """
    q, mask, refuser = call.q, call.mask, _what_refuses_masks(call)
    if can_read(mask):
        if _is_redundant(call, layer):
            if layer not in _HAD_REDUNDANT_MASK:
                if not refuser and mask_lists.suits_sparse_kernel(q, call.v, call.options):
                    mask_lists.prepare_sparse_kernel(q, call.v)  # this may be a graph's warm-up
                _HAD_REDUNDANT_MASK.add(layer)
            return {}
        _HAD_REDUNDANT_MASK.discard(layer)
        if refuser:
            raise NotImplementedError(_refusal(refuser))
    elif refuser:
        torch_private.assert_async(~hides_more(call), _refusal(refuser))
        return {}
    as_lists = mask_lists.suits_sparse_kernel(q, call.v, call.options)
    capturing = not torch.compiler.is_compiling() and is_capturing(q.device)
    if capturing and not as_lists and layer in _HAD_REDUNDANT_MASK:
        message = (
            "attention_mask hides more than attn_mask_type does, but the CUDA graph was warmed up "
            "with a mask that did not; warm it up with this mask"
        )
        torch_private.assert_async(~hides_more(call), message)
        return {}
    return mask_lists.mask_options(mask, q.shape[1], call.k.shape[1], as_lists)
