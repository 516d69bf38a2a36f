"""The base of the modules, which checks each field by its annotation when a module is made."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
from jax import Array

from transformer_engine.common.arguments import (
    check_bool,
    check_callable,
    check_count,
    check_number,
)
from transformer_engine.jax.array_arguments import check_float_dtype, check_integers
from transformer_engine.jax.sharding import check_logical_axes

Initializer = Callable[..., Any]  # (key, shape, dtype) -> an array, perhaps in one of Flax's boxes
Function = Callable[[Array], Array]
Rate = float  # from 0 to 1


def _check_type(kind: type, described: str, name: str, value: object) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {described}, not {value!r}")


def _check_pair(name: str, value: object) -> None:
    if len(check_integers(name, value)) != 2:
        raise TypeError(f"{name} must be a pair of integers, not {value!r}")


def _check_activations(name: str, value: object) -> None:
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        raise TypeError(f"{name} must be a tuple such as ('silu', 'linear'), not {value!r}")


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "bool": check_bool,
    "int": partial(check_count, minimum=1),
    "float": check_number,
    "str": partial(_check_type, str, "a string"),
    "Rate": partial(check_number, low=0, high=1),
    "DTypeLike": check_float_dtype,
    "Initializer": check_callable,
    "nn.Module": check_callable,
    "LogicalAxes": check_logical_axes,
    "int | Sequence[int]": check_integers,
    "Sequence[int]": check_integers,
    "tuple[int, int]": _check_pair,
    "Sequence[str | Function]": _check_activations,
    "Mapping[str, float]": partial(_check_type, Mapping, "a dict"),
}


class CheckedModule(nn.Module):
    def __post_init__(self) -> None:
        # The fields that a user's subclass adds are not checked.
        ours = next(c for c in type(self).__mro__ if c.__module__.startswith("transformer_engine."))
        for field in dataclasses.fields(ours):
            kind, optional, _ = str(field.type).partition(" | None")
            value = getattr(self, field.name)
            if kind in _CHECKS and not (optional and value is None):
                _CHECKS[kind](field.name, value)
        super().__post_init__()
