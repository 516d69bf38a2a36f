"""Tells from a module's bytecode whether it calls a child, or only takes the child's weight."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_METADATA = ("device", "dtype", "shape", "size", "requires_grad", "is_meta", "is_cuda")


class Usage(NamedTuple):
    called: bool  # or handed to something that may call it
    weight_read: bool


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _methods(owner: type) -> Iterator[CodeType]:
    """Yields the methods that forward may run. It skips initialisers, which touch all weights."""
    for base in owner.__mro__:
        for name, member in vars(base).items():
            if inspect.isfunction(member) and not {"init", "reset"} & set(name.split("_")):
                yield from _with_nested(
                    getattr(inspect.unwrap(member), "__code__", member.__code__)
                )


def _attributes_loaded(code: CodeType) -> list[str | None]:
    """For each instruction, the attribute that it loads, if any."""
    return [
        step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
        for step in dis.get_instructions(code)
        if step.opname != "EXTENDED_ARG"
    ]


@functools.lru_cache(maxsize=256)
def _usage_in(owner: type, child: str) -> Usage:
    called = weight_read = False
    for code in _methods(owner):
        loads = [*_attributes_loaded(code), None, None] if child in code.co_names else []
        for first, second, third in zip(loads, loads[1:], loads[2:], strict=False):
            if first == child:
                called |= second in (None, "forward", "__call__")
                weight_read |= second == "weight" and third not in _METADATA
    return Usage(called, weight_read)


def usage(parent: object, child: str) -> Usage:
    """Returns how `parent` uses its child. No flag is set if it is reached as in a container."""
    owner: type = type(parent)
    return _usage_in(owner, child)
