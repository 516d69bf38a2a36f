"""Makes `torch.distributed.checkpoint` save and load our layers whole with its default planners.

By itself it takes equal keys on different ranks for replicas, and loads only the keys and sizes
that a fresh model has. It has no hook for either, so `install` wraps the function that collects a
state dict for saving, and the one that sets up loading:

- A tensor-parallel shard, or an optimizer's state for one, is stored as `KEY.shard1of2`.
- `_extra_state` takes its saved size.
- The scales that a converted layer attaches to its weight are stored as `KEY._extra_state`.

Every other entry is left as it is.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from transformer_engine.pytorch.module import extra_state
from transformer_engine.pytorch.runtime import torch_private
from transformer_engine.pytorch.tensor import QuantizedTensor

_SHARD_KEY = re.compile(r"(.*)\.shard\d+of(\d+)")
# The parts of a key that PyTorch's `get_state_dict` removes.
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_Identity = tuple[object, ...]
WITH_SHARDS: weakref.WeakSet[Any] = weakref.WeakSet()  # the modules that have split parameters
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # whose state dict was asked for


def _identity(tensor: Tensor) -> _Identity:
    """The same for a parameter and for the detached tensor in its state dict."""
    held = getattr(tensor, "_local_tensor", tensor)
    if isinstance(held, QuantizedTensor):
        held = next(iter(held._held().values()))
    if type(held) not in (Tensor, torch.nn.Parameter) or held.layout != torch.strided:
        return (id(tensor),)
    return held.untyped_storage()._cdata, held.storage_offset(), tensor.shape


def _split_parameters() -> Iterator[tuple[Tensor, str | None, str]]:
    """Each tensor-parallel parameter of this process, its key if it has had one, and the suffix."""
    for module in list(WITH_SHARDS):
        ranks, prefix = module.shard_ranks(), module.saved_prefix
        if len(ranks) < 2 or not dist.is_initialized() or dist.get_rank() not in ranks:
            continue
        suffix = f".shard{ranks.index(dist.get_rank())}of{len(ranks)}"
        for name, parameter in module._parameters.items():
            if parameter is None or not getattr(parameter, "tensor_model_parallel", False):
                continue
            mesh = getattr(parameter, "device_mesh", None)
            # A DTensor whose mesh includes the group describes its own place in the whole.
            if mesh is None or not set(ranks) <= set(mesh.mesh.flatten().tolist()):
                yield parameter, None if prefix is None else prefix + name, suffix


def _names(key: str) -> tuple[str, ...]:
    return tuple(name for name in key.split(".") if name and name not in _WRAPPERS)


class _Shards:
    """Knows a shard by its memory, and a copy of one, as on the CPU, by its key and shape."""

    def __init__(self) -> None:
        self._suffixes: dict[_Identity, str] = {}
        for parameter, key, suffix in _split_parameters():
            states = [optimizer.state.get(parameter, {}) for optimizer in _optimizers]
            for tensor in (parameter, *(value for state in states for value in state.values())):
                if isinstance(tensor, Tensor) and tensor.dim() > 0:
                    self._suffixes[_identity(tensor)] = suffix
            if key is not None:
                self._suffixes[_names(key), parameter.shape] = suffix

    def suffix(self, key: str, value: object) -> str:
        """Empty for anything but a shard."""
        if not self._suffixes or not isinstance(value, Tensor) or _SHARD_KEY.fullmatch(key):
            return ""  # async_save collects twice, so a key may have its suffix already
        names = _names(key)
        # The caller's keys come before the parameter's, and an optimizer's name for a state after.
        ends = (len(names), len(names) - 1)
        by_key = [(names[start:end], value.shape) for end in ends for start in range(end)]
        found = map(self._suffixes.get, (_identity(value), *by_key))
        return next(filter(None, found), "")


def _for_saving(state_dict: dict[str, Any]) -> dict[str, Any]:
    shards, attached = _Shards(), {}

    def visit(value: Any, path: str) -> Any:
        """`value` itself, unless a key inside it changes."""
        if isinstance(value, Tensor):
            if (scales := extra_state.attached_to(value)) is not None:
                attached[f"{path}_extra_state"] = scales
            return value
        if not isinstance(value, Mapping | list):
            return value
        changed, entries = False, {}
        for key, old in value.items() if isinstance(value, Mapping) else enumerate(value):
            new, suffix = visit(old, f"{path}{key}."), shards.suffix(f"{path}{key}", old)
            if suffix and isinstance(value, list):
                new = {suffix.lstrip("."): old}
            elif suffix:
                key, changed = f"{key}{suffix}", True
            changed |= new is not old
            entries[key] = new
        if not changed:
            return value
        return list(entries.values()) if isinstance(value, list) else entries

    renamed: dict[str, Any] = visit(state_dict, "")
    return renamed | attached


def _prepare_loading(flat: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Changes a planner's flattened state dict to the keys and sizes that were saved."""
    shards = _Shards()
    shard_counts = {match[1]: match[2] for match in map(_SHARD_KEY.fullmatch, saved) if match}
    for key, value in list(flat.items()):
        if not isinstance(value, Tensor):
            continue
        scales_key = f"{key}._extra_state"
        if scales_key in saved and scales_key not in flat:
            flat[scales_key] = extra_state.empty().resize_(saved[scales_key].size)
        extra_state.attach(value, flat.get(scales_key))
        if key in shard_counts:
            own_key = key + shards.suffix(key, value)
            if own_key not in saved:
                raise ValueError(
                    f"{key} was saved in {shard_counts[key]} tensor-parallel shards, and the given "
                    "tensor is none of them. Load into the state dict of a model on a tp_group of "
                    "that size; a checkpoint for any size needs sharded_state_dict and load_sharded"
                )
            flat[own_key] = flat.pop(key)
        elif key.endswith("_extra_state") and type(value) is Tensor and value.dtype == torch.uint8:
            value.resize_(getattr(saved.get(key), "size", value.shape))


@functools.cache
def install() -> None:
    """Wraps PyTorch's functions. The first layer that is built or unpickled calls this."""
    if not dist.is_available():
        return
    from torch.distributed.checkpoint import state_dict_saver
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

    collect = torch_private.stateful_to_state_dict
    set_up, optimizer_state = DefaultLoadPlanner.set_up_planner, Optimizer.state_dict

    @functools.wraps(collect)
    def collect_for_saving(state_dict: dict[str, Any]) -> dict[str, Any]:
        return _for_saving(collect(state_dict))

    @functools.wraps(set_up)
    def set_up_loading(self: Any, *args: Any, **kwargs: Any) -> None:
        set_up(self, *args, **kwargs)
        if self.metadata is not None:
            _prepare_loading(self.state_dict, self.metadata.state_dict_metadata)

    @functools.wraps(optimizer_state)
    def noted_state_dict(self: Optimizer) -> dict[str, Any]:
        if WITH_SHARDS:
            _optimizers.add(self)
        return optimizer_state(self)

    setattr(state_dict_saver, collect.__name__, collect_for_saving)
    DefaultLoadPlanner.set_up_planner = set_up_loading  # type: ignore[method-assign]
    Optimizer.state_dict = noted_state_dict  # type: ignore[method-assign]
