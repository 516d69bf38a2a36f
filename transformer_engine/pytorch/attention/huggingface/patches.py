"""Wraps two functions of transformers, where it has no hook. Other implementations pass through."""

from __future__ import annotations

import functools
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from transformer_engine.pytorch.attention.huggingface.layouts import restarts
from transformer_engine.pytorch.attention.huggingface.models import (
    RUNNING_PASS,
    calls_registered_attention,
)
from transformer_engine.pytorch.attention.readings import can_read

_NAMES: set[str] = set()  # under which our attention is registered


def _let_models_keep_their_attention(model_base: Any) -> None:
    """transformers lets every model load with a registered name, and some then raise a KeyError."""
    choose = model_base.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_or_keep(self: Any, requested_attention: Any, *rest: Any, **named: Any) -> Any:
        if requested_attention in _NAMES and not calls_registered_attention(type(self)):
            warnings.warn(
                f"{type(self).__name__} computes attention itself, so its own layers do not use "
                f"attn_implementation={requested_attention!r}",
                stacklevel=2,
            )
            requested_attention = None
        return choose(self, requested_attention, *rest, **named)

    model_base.get_correct_attn_implementation = choose_or_keep


def _document_starts(arguments: dict[str, Any], mask: Tensor | None) -> Tensor | None:
    """Returns [b, s] booleans that mark where position_ids start again, or None if they cannot."""
    cache, positions = arguments["cache"], arguments.get("position_ids")
    tokens = arguments["inputs_embeds"].shape[1]
    if tokens < 2 or not isinstance(positions, Tensor) or positions.shape[1:] != (tokens,):
        return None
    cached = 0 if cache is None else cache.get_seq_length()
    if not isinstance(cached, Tensor) and cached:  # a static cache counts in a tensor
        return None
    if mask is None:
        starts = restarts(positions, None)
    else:
        real = pad(mask, (0, tokens - mask.shape[1]))
        lowest = positions.where(real, torch.iinfo(positions.dtype).max).amin(1, keepdim=True)
        starts = real & (positions == lowest) & (real.cumsum(1) > 1)
    starts = starts & (cached == 0)
    return None if can_read(starts) and not starts.any() else starts


def _mask_packed_documents(masks: Any) -> None:
    """transformers masks packed documents only if there is no cache and no padding mask.

    The attention function cannot always make up for that: some models give it no position_ids.
    Where transformers cannot take the documents' numbers, they reach our mask function in place of
    the padding mask, which is otherwise boolean.
    """
    prepare = masks._preprocess_mask_arguments
    # Its releases differ in these two names.
    newer = {"past_key_values": "cache", "input_embeds": "inputs_embeds"}
    names = [newer.get(name, name) for name in inspect.signature(prepare).parameters][1:]

    @functools.wraps(prepare)
    def prepare_with_documents(config: Any, *rest: Any, **named: Any) -> Any:
        is_done, mask, documents, *sizes = prepare(config, *rest, **named)
        if config._attn_implementation not in _NAMES:
            return is_done, mask, documents, *sizes
        arguments = dict(zip(names, rest, strict=False))
        arguments.update({newer.get(name, name): value for name, value in named.items()})
        RUNNING_PASS.unmasked_starts = None
        starts = None if is_done or documents is not None else _document_starts(arguments, mask)
        if starts is None:
            return is_done, mask, documents, *sizes
        cached = 0 if mask is None else mask.shape[1] - starts.shape[1]  # then nothing starts
        numbers = pad(starts, (0, cached)).cumsum(1) + 1
        numbers = numbers.expand(arguments["inputs_embeds"].shape[0], -1)
        if mask is not None:
            mask = numbers * mask
        elif not can_read(starts):
            # A mask would cost the mask-free kernels, and nearly always there is one document.
            RUNNING_PASS.unmasked_starts = starts
        elif getattr(arguments["cache"], "is_compileable", False):  # it has more keys than tokens
            mask = numbers
        else:
            documents = numbers
        return is_done, mask, documents, *sizes

    masks._preprocess_mask_arguments = prepare_with_documents


def patch_for(name: str, model_base: Any, masks: Any) -> None:
    """`model_base` is transformers' PreTrainedModel, and `masks` its masking_utils."""
    if not _NAMES:
        _let_models_keep_their_attention(model_base)
        _mask_packed_documents(masks)
    _NAMES.add(name)
