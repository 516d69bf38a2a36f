"""Reads the `_extra_state` that NVIDIA's Transformer Engine pickles, without running any of it.

The pickle may name only what `_Unpickler.find_class` lists, and gets inert stand-ins even for
those. It holds a dict, which under delayed scaling has "scale_fwd" [entries] and
"amax_history_fwd" [steps, entries], the same for "bwd", and the recipe.
"""

from __future__ import annotations

import io
import pickle
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.recipe import Format
from transformer_engine.pytorch.quant.interface import AmaxHistory

_RECIPE_MODULE = "transformer_engine.common.recipe"
_RECIPE_PARTS = {
    ("megatron.core.extensions.transformer_engine", "TEDelayedScaling"),
    ("megatron.core.transformer.custom_layers.transformer_engine", "TEDelayedScaling"),
    ("builtins", "getattr"),  # some versions of Python pickle an enum's member by its name
    *(("torch", name) for name in ("device", "float32", "float16", "bfloat16")),
}
_MAX_STEPS = 2**20


class _Record:
    """Stands for a recipe or a part of one. It keeps its arguments and attributes."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> _Record:
        record = super().__new__(cls)
        record.arguments = arguments
        return record


def _load_plain(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _rebuild_tensor(
    storage: Any, offset: int, size: Sequence[int], stride: Sequence[int], *_: object
) -> Tensor:
    """Unlike PyTorch's, it cannot make the storage grow."""
    values = torch.empty(0, dtype=storage.dtype, device="cpu").set_(storage._untyped_storage)
    return values.as_strided(size, stride, offset)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Each result is new or immutable, since a pickle can set attributes on it."""
        if module == _RECIPE_MODULE or (module, name) in _RECIPE_PARTS:
            return type("Record", (_Record,), {})
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: _load_plain(data)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _rebuild_tensor(*arguments)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is not on the allow-list")


def _history(state: dict[str, Any], side: str) -> AmaxHistory:
    scale, past = state[f"scale_{side}"], state[f"amax_history_{side}"]
    if past.dim() != 2 or scale.shape != past.shape[1:] or not 0 < len(past) <= _MAX_STEPS:
        raise ValueError(f"scale_{side} and amax_history_{side} have shapes that do not match")
    if past.nbytes > past.untyped_storage().nbytes():
        raise ValueError(f"amax_history_{side} is larger than its data")
    scale, past = scale.float().clone(), past.T.float().clone(memory_format=torch.contiguous_format)
    return AmaxHistory(scale, torch.zeros_like(scale), past)


def _is_hybrid(state: dict[str, Any]) -> bool:
    """Whether the gradients' scales are for E5M2, as they are by default."""
    largest = state.get("extra_fp8_variables", {}).get("fp8_max_bwd")
    member = getattr(state.get("recipe"), "fp8_format", None)
    if largest is None and isinstance(member, _Record):
        value = member.arguments[-1]  # the member's name, or its (max_fwd, max_bwd)
        largest = Format[value].value.max_bwd if isinstance(value, str) else value.arguments[-1]
    return bool(largest != Format.E4M3.value.max_bwd)


def read(data: bytes) -> tuple[AmaxHistory, AmaxHistory, bool] | None:
    """The forward scales, the gradients' and `_is_hybrid`. None if the recipe had no such scales.

    Damaged or foreign data raises, with any kind of exception.
    """
    is_zip = data.startswith(b"PK")  # Transformer Engine 1 used torch.save
    state = _load_plain(data) if is_zip else _Unpickler(io.BytesIO(data)).load()
    if state is None:
        return None
    if not isinstance(state, dict):
        raise TypeError(f"it holds a {type(state).__name__}")
    state = state | state.get("forward", {}) | state.get("backward", {})  # as operations nest them
    if "scale_fwd" not in state:
        if not isinstance(state.get("recipe"), _Record) and "extra_fp8_variables" not in state:
            raise ValueError("it holds neither scales nor a recipe")
        return None
    return _history(state, "fwd"), _history(state, "bwd"), _is_hybrid(state)
