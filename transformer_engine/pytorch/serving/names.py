"""Links the tensors of a model to those of its checkpoint.

transformers keeps some models under other names than it saves them, and stacks, joins or splits
some tensors as it loads. Servers know the saved form. The rules for both directions are taken from
transformers, which is imported only for one of its models.
"""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Collection, Iterable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from transformer_engine.common.arguments import first_of
from transformer_engine.pytorch.models.layer_names import without_wrappers
from transformer_engine.pytorch.serving.huggingface import is_pretrained

Tensors = dict[str, Tensor]
Convert = Callable[[Tensors], Tensors]


class Link(NamedTuple):
    """Tensors of the model, and those of the checkpoint that hold the same values."""

    held: list[str]
    stored: list[str]
    convert: Convert | None = None  # from one side to the other; None for a mere renaming


def same_names(keys: Iterable[str]) -> list[Link]:
    return [Link([without_wrappers(key)], [key]) for key in keys]


def moves_whole_rows(convert: Convert, rows: dict[str, int]) -> bool:
    """Whether matrices with these rows are only cut, joined or reordered by rows. If so, the same
    conversion applies to a quantized weight's codes and to its scales."""
    row = torch.arange(1.0, 13.0, device="cpu")
    try:
        results = convert({key: row.repeat(count, 1) for key, count in rows.items()}).values()
    except (RuntimeError, ValueError, IndexError):
        return False
    return all(t.shape[1:] == row.shape and bool((t == row).all()) for t in results)


def _loading() -> Any:
    return import_module("transformers.core_model_loading")


def _apply(model: Any, rule: Any, name: str, patterns: dict[str, str], stored: Tensors) -> Tensors:
    """Runs one of transformers' converters. `patterns` has the pattern that each key matched."""
    rule = copy.deepcopy(rule)  # it collects the tensors in itself
    for key, pattern in patterns.items():
        rule.add_tensor(name, key, pattern, stored[key])
    try:
        result = rule.convert(name, model=model, config=model.config)
    except (RuntimeError, ValueError, LookupError) as error:
        sources = first_of(list(patterns))
        raise ValueError(f"tensor {sources} cannot be made into {name}: {error}") from error
    result = result[0] if isinstance(result, tuple) else result  # as in transformers 5.0
    return {key: value[0] if isinstance(value, list) else value for key, value in result.items()}


def links_for_reading(
    model: Any, held: Collection[str], stored: Tensors
) -> tuple[list[Link], list[Any]]:
    """Links as `from_pretrained` makes them, and the rules of transformers that were used.

    `held` has the model's keys, and `stored` a meta tensor for each of the checkpoint's.
    """
    loading = _loading()
    rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    known = dict.fromkeys(held, True)

    links: list[Link] = []
    sources: dict[str, dict[str, str]] = {}  # by converted tensor: the pattern of each stored key
    for key in sorted(stored, key=loading.dot_natural_key):  # expert 2 comes before expert 10
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, known
        )
        if name not in known:
            links.append(Link([key], [key]))
        elif pattern is None:
            links.append(Link([name], [key]))
        else:
            sources.setdefault(name, {})[key] = pattern
    for name, patterns in sources.items():
        rule = by_pattern[next(iter(patterns.values()))]
        convert = functools.partial(_apply, model, rule, name, patterns)
        links.append(Link(list(convert(stored)), list(patterns), convert))
    return links, [rule for rule in rules if not hasattr(rule, "was_used") or rule.was_used()]


def _round_trip(model: Module, held: Tensors) -> list[Link] | None:
    """None if `from_pretrained` would not find each tensor where `save_pretrained` puts it."""
    revert = functools.partial(_loading().revert_weight_conversion, model)
    try:
        stored = revert(dict(held))
        links, _ = links_for_reading(model, held, stored)
    except (RuntimeError, ValueError, LookupError):
        return None
    if sorted(key for link in links for key in link.held) != sorted(held):
        return None
    for link in links:
        if link.convert is None and stored[link.stored[0]] is not held[link.held[0]]:
            return None
    return [link if link.convert is None else link._replace(convert=revert) for link in links]


def links_for_writing(model: Module, held: Tensors) -> list[Link]:
    """Links as `save_pretrained` makes them, in the order of `held`, whose tensors are meta."""
    if not is_pretrained(model):
        return same_names(held)
    links = _round_trip(model, held)
    if links is None:
        warnings.warn(
            f"transformers could not load this {type(model).__name__} from the names that "
            "save_pretrained gives its tensors, so they keep those of its state dict",
            stacklevel=4,
        )
        return same_names(held)
    order = {key: position for position, key in enumerate(held)}
    return sorted(links, key=lambda link: order[link.held[0]])
