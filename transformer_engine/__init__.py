"""Block-scaled training on any device, with Transformer Engine's API."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

# Clients gate features on the release of Transformer Engine that this stands in for. Ours follows.
__version__ = "2.11.0+open.0.1.0"
_NEEDS = {"pytorch": "torch", "jax": "flax"}


def __getattr__(name: str) -> ModuleType:
    """Loads a front end on first use: clients look for `.pytorch` after a bare import."""
    if name == "common" or (name in _NEEDS and find_spec(_NEEDS[name]) is not None):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
