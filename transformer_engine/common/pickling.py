"""Pickles internal classes under fixed names, so that saved files outlive a move of the code.

A pickle names a class by its module. An instance of a registered class is instead pickled as a call
of `restore`, with a format version and the registered name.
"""

from __future__ import annotations

import copyreg
from typing import Any

VERSION = 2  # Version 1 named each class by its module.
_classes: dict[str, Any] = {}


def register(name: str, cls: type) -> None:
    """Files hold `name`, so it must not change when the class is renamed."""

    def reduce(instance: Any) -> tuple[Any, ...]:
        make, args, *state = instance.__reduce_ex__(2)
        calls_init = make is cls  # otherwise it is copyreg.__newobj__, and args[0] is the class
        return restore, (VERSION, name, calls_init, args if calls_init else args[1:]), *state

    _classes[name] = cls
    copyreg.pickle(cls, reduce)


def restore(version: int, name: str, calls_init: bool, args: tuple[Any, ...]) -> Any:
    """Makes an instance, before pickle sets its state. Files name this function by its path."""
    if version != VERSION or name not in _classes:
        raise ValueError(
            f"this release cannot read a pickled {name} of format version {version}; "
            "upgrade transformer_engine"
        )
    cls = _classes[name]
    return cls(*args) if calls_init else cls.__new__(cls, *args)
