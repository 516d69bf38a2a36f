"""Attention for the models of Hugging Face's transformers."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.checks import check_extra
from transformer_engine.pytorch.attention.function import attention, autocast_qkv
from transformer_engine.pytorch.attention.huggingface import models
from transformer_engine.pytorch.attention.huggingface.arguments import check_arguments
from transformer_engine.pytorch.attention.huggingface.layouts import Documents, Request, layout_of
from transformer_engine.pytorch.attention.huggingface.patches import patch_for
from transformer_engine.pytorch.attention.sparse.mask_lists import attend, suits_sparse_kernel
from transformer_engine.pytorch.attention.sparse.top_k_blocks import Blocks, check_blocks


def _only_selected(mask: Tensor | None, indices: Tensor, keys: int, causal: bool) -> Tensor:
    """Restricts the mask to the keys among each query's `indices` [b, (h,) sq, top k]."""
    indices = indices.long() if indices.dim() == 4 else indices.long()[:, None]
    indices = indices.where((indices >= 0) & (indices < keys), keys)
    selected = indices.new_zeros(*indices.shape[:3], keys + 1, dtype=torch.bool)
    selected = selected.scatter(3, indices, True)[..., :keys]
    if mask is None:
        return selected.tril(keys - selected.shape[2]) if causal else selected
    return mask.where(selected, False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    blocks: Blocks | None = None,
    *,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    sliding_window: int | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [b, h, s, d] and returns [b, s, h, d]. The mask is additive, or True where seen."""
    check_arguments(module, others)
    q, k, v = autocast_qkv(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    batch = max(q.shape[0], k.shape[0])
    if not q.shape[0] == k.shape[0] == v.shape[0]:
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    scores = _, heads, queries, keys = batch, q.shape[2], q.shape[1], k.shape[1]
    causal = models.is_causal(module) if is_causal is None else is_causal
    mask = attention_mask
    if mask is not None:
        kind = "bool" if mask.dtype == torch.bool else "float"
        mask = check_extra("attention_mask", mask[..., :keys], kind, scores, q)
    if indices is not None:
        mask = _only_selected(mask, indices, keys, causal)
    options: dict[str, Any] = {
        "scale": scaling,
        "dropout": dropout,
        "softcap": softcap or 0.0,
        "sinks": s_aux,
        "bias": position_bias,
        "blocks": blocks,
    }
    request = Request(
        batch=batch,
        queries=queries,
        keys=keys,
        causal=bool(causal),
        reach=(sliding_window or 0) - 1,
        can_pack=position_bias is None and blocks is None,
        as_lists=suits_sparse_kernel(q, v, options),
        device=q.device,
    )
    documents = Documents(cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k)
    layout = layout_of(module, request, mask, documents, position_ids)
    options |= layout.options
    if position_bias is not None:
        added = layout.options.get("bias")
        bias = position_bias[..., : layout.keys] if added is None else position_bias + added
        options["bias"] = bias
    if layout.keys < keys:
        k, v = k[:, : layout.keys], v[:, : layout.keys]
    if "cu_seqlens_q" in options:
        out, lse = attention(*(x.flatten(0, 1) for x in (q, k, v)), **options)
        out, lse = out.unflatten(0, (batch, queries)), lse.unflatten(1, (batch, queries))
        lse = lse.transpose(0, 1)
    else:
        out, lse = attend(q, k, v, **options)
    if sinks is not None:  # one sink logit per query, whereas s_aux has one per head
        sinks = sinks[:, None, None] if sinks.dim() == 1 else sinks
        sinks = check_extra("sinks", sinks, "float", (batch, heads, queries, 1), q)
        out = (out * torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)).to(out.dtype)
    return out.contiguous(), None


def register_huggingface_attention(
    name: str = "transformer_engine", *, blocks: Blocks | None = None
) -> str:
    """Lets transformers' models take `attn_implementation=name`, and returns the name.

    With `blocks`, the attention of that name is block-sparse.
    """
    function = functools.partial(_attention, blocks=check_blocks(blocks))
    transformers = importlib.import_module("transformers")
    masks = importlib.import_module("transformers.masking_utils")
    transformers.AttentionInterface.register(name, function)
    masks.AttentionMaskInterface.register(name, models.mask_function(masks))
    patch_for(name, transformers.PreTrainedModel, masks)
    return name
