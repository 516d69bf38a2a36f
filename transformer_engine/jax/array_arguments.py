"""Checks for arrays, whose errors name what was wrong."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from transformer_engine.jax.backends.interface import WIDE_DTYPES


def check_array(name: str, x: object) -> Array:
    if not isinstance(x, Array | np.ndarray):
        raise TypeError(f"{name} must be an array, not {type(x).__name__}")
    return x if isinstance(x, Array) else jnp.asarray(x)


def check_dtype(name: str, dtype: Any, choices: Collection[Any] = WIDE_DTYPES) -> np.dtype[Any]:
    if jnp.dtype(dtype) not in choices:
        expected = ", ".join(map(str, choices))
        raise TypeError(f"{name} is {jnp.dtype(dtype)}; expected one of {expected}")
    return np.dtype(dtype)


def check_floats(name: str, x: object) -> Array:
    array = check_array(name, x)
    check_dtype(f"the dtype of {name}", array.dtype, (*WIDE_DTYPES, jnp.dtype(jnp.float64)))
    return array


def as_tuple(values: int | Iterable[int]) -> tuple[int, ...]:
    return tuple(values) if isinstance(values, Iterable) else (values,)


def check_axes(name: str, axes: int | Iterable[int], ndim: int) -> tuple[int, ...]:
    """The axes, counted from the front."""
    given = tuple(map(operator.index, as_tuple(axes)))
    if not all(-ndim <= axis < ndim for axis in given) or len({a % ndim for a in given}) < len(
        given
    ):
        raise ValueError(f"{name} has the axes {given}; expected distinct ones of {ndim}")
    return tuple(axis % ndim for axis in given)
