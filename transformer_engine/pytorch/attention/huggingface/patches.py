"""Wraps two functions of transformers, where it has no hook. Other implementations pass through."""

from __future__ import annotations

import functools
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.huggingface.layouts import restarts
from transformer_engine.pytorch.attention.huggingface.models import calls_registered_attention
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


def _documents_beside_empty_cache(arguments: dict[str, Any]) -> Tensor | None:
    """The number of each token's document, if position_ids mark several."""
    cache = arguments.get("cache", arguments.get("past_key_values"))
    positions = arguments.get("position_ids")
    if cache is None or getattr(cache, "is_compileable", False):  # a static one has more keys
        return None
    if arguments["attention_mask"] is not None or not isinstance(positions, Tensor):
        return None
    if positions.dim() != 2 or positions.shape[1] < 2 or not can_read(positions):
        return None
    starts = restarts(positions, None)
    if not starts.any() or cache.get_seq_length():
        return None
    embeds = arguments["inputs_embeds" if "inputs_embeds" in arguments else "input_embeds"]
    return starts.cumsum(1).expand(len(embeds), -1)


def _mask_documents_beside_a_cache(masks: Any) -> None:
    """transformers masks packed documents only without a cache, but models make one by default.

    The attention function cannot always make up for that: some models give it no position_ids.
    """
    prepare = masks._preprocess_mask_arguments
    signature = inspect.signature(prepare)

    @functools.wraps(prepare)
    def prepare_with_documents(config: Any, *rest: Any, **named: Any) -> Any:
        is_done, mask, documents, *sizes = prepare(config, *rest, **named)
        is_ours = not torch.compiler.is_compiling() and config._attn_implementation in _NAMES
        if is_ours and not is_done and documents is None:
            arguments = signature.bind(config, *rest, **named).arguments
            documents = _documents_beside_empty_cache(arguments)
        return is_done, mask, documents, *sizes

    masks._preprocess_mask_arguments = prepare_with_documents


def patch_for(name: str, model_base: Any, masks: Any) -> None:
    """`model_base` is transformers' PreTrainedModel, and `masks` its masking_utils."""
    if not _NAMES:
        _let_models_keep_their_attention(model_base)
        _mask_documents_beside_a_cache(masks)
    _NAMES.add(name)
