"""Reads a tensor's values on the host once in each pass through a model, not once in each layer."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from transformer_engine.pytorch.runtime.operators import is_plain
from transformer_engine.pytorch.runtime.torch_context import is_capturing, unseen_by_checkpoints

_Result = TypeVar("_Result")


class _Reading(NamedTuple):
    result: Any
    layers: set[int]  # the ids of the layers that have used it
    others: Sequence[Tensor | None]  # kept alive, since the key holds their addresses


# By storage, because each layer may get another view, as under a reentrant checkpoint.
_READINGS: weakref.WeakKeyDictionary[Any, dict[Hashable, _Reading]] = weakref.WeakKeyDictionary()


def can_read(x: Tensor) -> bool:
    """Whether the host may branch on x. Compiled and captured code will also see other values."""
    return not torch.compiler.is_compiling() and is_plain(x) and not is_capturing(x.device)


def _identity(x: Tensor | None) -> Hashable:
    if x is None:
        return None
    return x.data_ptr(), x.shape, x.stride(), 0 if x.is_inference() else x._version


def read_once(
    layer: torch.nn.Module,
    x: Tensor,
    others: Sequence[Tensor | None],
    settings: Hashable,
    read: Callable[[], _Result],
) -> _Result:
    """Returns `read()`, which depends on x, `others` and `settings`, and must not hold on to x.

    Layers share a result until a tensor's version changes or one of the layers comes again. The
    version alone is not enough: collectives, graph replays and writes to `.data` do not change it.
    """
    readings = _READINGS.setdefault(x.untyped_storage(), {})
    for stale in [key for key, reading in readings.items() if id(layer) in reading.layers]:
        readings.pop(stale, None)
    key = settings, torch.is_inference_mode_enabled(), *map(_identity, (x, *others))
    if (reading := readings.get(key)) is None:
        with unseen_by_checkpoints():
            reading = readings[key] = _Reading(read(), set(), others)
    reading.layers.add(id(layer))
    result: _Result = reading.result
    return result
