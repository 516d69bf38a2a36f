"""Attention for the models of Hugging Face's transformers."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.arguments import refuse
from transformer_engine.pytorch.functional.attention import attention
from transformer_engine.pytorch.functional.top_k_blocks import Blocks, check_blocks


def _has_untold_window(module: torch.nn.Module, arguments: dict[str, Any]) -> bool:
    """Some models put their windows or chunks into the mask, and nowhere else."""
    config = getattr(module, "config", None)
    if getattr(config, "attention_chunk_size", None):
        return True
    return bool(getattr(config, "sliding_window", None)) and "sliding_window" not in arguments


def _within_documents(mask: Tensor, cu_seqlens: Tensor) -> Tensor:
    """The mask of a packed row, which keeps the documents apart only if the model has no cache."""
    tokens = torch.arange(mask.shape[-1], device=mask.device)
    document = torch.bucketize(tokens, cu_seqlens.to(mask.device), right=True)
    apart = document[: mask.shape[-2], None] != document
    return mask.masked_fill(apart, False if mask.dtype == torch.bool else -torch.inf)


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
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [b, h, s, d] and the masks of the "sdpa" implementation; gives [b, s, h, d]."""
    refuse(
        "this attention implementation",
        output_attentions=(bool(others.get("output_attentions")), False),
        head_mask=(others.get("head_mask"), None),
    )
    batch = max(query.shape[0], key.shape[0])
    q, k, v = (x.transpose(1, 2).expand(batch, -1, -1, -1) for x in (query, key, value))
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options: dict[str, Any] = {
        "scale": scaling,
        "dropout": dropout,
        "softcap": softcap or 0.0,
        "sinks": s_aux,
        "bias": position_bias,
        "blocks": blocks,
    }
    packed = others.get("cu_seq_lens_q") is not None and batch == 1  # documents in one row
    if packed and attention_mask is not None and _has_untold_window(module, others):
        attention_mask = _within_documents(attention_mask, others["cu_seq_lens_q"])
    elif packed:
        reach = (others.get("sliding_window") or 0) - 1
        out, _ = attention(
            *(q[0], k[0], v[0]),
            causal=causal,
            window=(reach, reach),
            bottom_right=True,
            cu_seqlens_q=others["cu_seq_lens_q"],
            cu_seqlens_kv=others.get("cu_seq_lens_k"),
            max_seqlen_q=others.get("max_length_q"),
            max_seqlen_kv=others.get("max_length_k"),
            **options,
        )
        return out[None].contiguous(), None

    if attention_mask is None:
        options["causal"] = causal and q.shape[1] > 1  # a lone query is the newest token
    elif attention_mask.dtype == torch.bool:
        options["mask"] = ~attention_mask[..., : k.shape[1]]
    else:
        added = attention_mask[..., : k.shape[1]]
        options["bias"] = added if position_bias is None else added + position_bias
    return attention(q, k, v, **options)[0].contiguous(), None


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
    masks.AttentionMaskInterface.register(name, masks.sdpa_mask)
    return name
