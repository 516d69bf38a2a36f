"""What a model of transformers expects of its attention implementation, as its class declares."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


def _is_table_of_attention_classes(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("eager"), type)


def calls_registered_attention(model: Any) -> bool:
    """False for a model class that computes attention itself, as BLOOM and Falcon do."""
    sources = [
        vars(sys.modules[base.__module__])
        for base in model.__mro__
        if getattr(base, "config_class", None) and base.__module__ in sys.modules
    ]
    if any(_is_table_of_attention_classes(x) for names in sources for x in names.values()):
        return False
    if any("ALL_ATTENTION_FUNCTIONS" in names for names in sources):
        return True
    return bool(model._can_set_attn_implementation())  # true if only its submodels attend


def _declares_causality(model: Any) -> bool:
    """Whether a model class promises that its attention modules' `is_causal` can replace a mask.

    Support for FlashAttention alone is not enough: PEGASUS-X's decoder claims not to be causal.
    """
    takes_any_function = model._supports_flash_attn and model._supports_attention_backend
    return bool(model._supports_sdpa or takes_any_function)


def _subclasses(base: type) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


@functools.cache
def _look_up_models_of(config: type) -> bool:
    every = list(_subclasses(importlib.import_module("transformers").PreTrainedModel))
    found = [model for model in every if model.config_class in config.__mro__] or [
        # The config of a part that is no model of its own goes by the models beside it.
        model
        for model in every
        if getattr(model.config_class, "__module__", None) == config.__module__
    ]
    return bool(found) and all(
        _declares_causality(model) and calls_registered_attention(model) for model in found
    )


@torch.compiler.assume_constant_result
def _needs_no_eager_mask(config: type) -> bool:
    """Whether the models of this config class leave their masks to the attention function.

    The others may add a mask to scores or extend it, and take None to hide nothing.
    """
    return _look_up_models_of(config)


def is_causal(module: torch.nn.Module) -> bool:
    """What no mask means for this attention module."""
    declared = getattr(module, "is_causal", None)
    if declared is not None:
        return bool(declared)
    config = getattr(module, "config", None)
    return config is None or _needs_no_eager_mask(type(config))


def mask_function(masks: Any) -> Callable[..., Tensor | None]:
    """Makes the function that gives a model its mask, from transformers' `masking_utils`."""

    def mask(*positional: Any, **arguments: Any) -> Tensor | None:
        config, make = arguments.get("config"), masks.sdpa_mask
        if config is not None and not _needs_no_eager_mask(type(config)):
            make = masks.eager_mask
            arguments["allow_is_bidirectional_skip"] = False
        elif arguments.get("kv_length") != _query_length(arguments) != 1:
            # Without a mask the last query stands at the last key, but a static cache ends in
            # unused places.
            arguments["allow_is_causal_skip"] = False
        made: Tensor | None = make(*positional, **arguments)
        return made

    return mask


def _query_length(arguments: dict[str, Any]) -> Any:
    positions = arguments.get("cache_position")  # early releases of transformers 5 give only this
    return arguments.get("q_length") if positions is None else positions.shape[0]
