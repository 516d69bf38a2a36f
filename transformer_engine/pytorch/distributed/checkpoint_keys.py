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
from transformer_engine.pytorch.module.tensor_parallel import WITH_SHARDS
from transformer_engine.pytorch.tensor import QuantizedTensor

_SHARD_KEY = re.compile(r"(.*)\.shard\d+of(\d+)")
_Identity = tuple[object, ...]
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # whose state dict was asked for


def _identity(tensor: Tensor) -> _Identity:
    """The same for a parameter and for the detached tensor in its state dict."""
    held = getattr(tensor, "_local_tensor", tensor)
    if isinstance(held, QuantizedTensor):
        held = next(iter(held._held().values()))
    if type(held) not in (Tensor, torch.nn.Parameter) or held.layout != torch.strided:
        return (id(tensor),)
    return held.untyped_storage()._cdata, held.storage_offset(), tensor.shape


def _shards() -> Iterator[tuple[Tensor, str]]:
    """Each tensor-parallel parameter of this process, with the suffix of its key."""
    for module in list(WITH_SHARDS):
        ranks = module.shard_ranks()
        if len(ranks) < 2 or not dist.is_initialized() or dist.get_rank() not in ranks:
            continue
        for parameter in module._parameters.values():
            if parameter is None or not getattr(parameter, "tensor_model_parallel", False):
                continue
            mesh = getattr(parameter, "device_mesh", None)
            # A DTensor whose mesh includes the group describes its own place in the whole.
            if mesh is None or not set(ranks) <= set(mesh.mesh.flatten().tolist()):
                yield parameter, f".shard{ranks.index(dist.get_rank())}of{len(ranks)}"


def _suffixes() -> dict[_Identity, str]:
    suffixes = {}
    for parameter, suffix in _shards():
        states = [optimizer.state.get(parameter, {}) for optimizer in _optimizers]
        moments = [value for state in states for value in state.values()]
        for tensor in (parameter, *moments):
            if isinstance(tensor, Tensor) and tensor.dim() > 0:
                suffixes[_identity(tensor)] = suffix
    return suffixes


def _suffix(value: object, suffixes: dict[_Identity, str]) -> str:
    return suffixes.get(_identity(value), "") if suffixes and isinstance(value, Tensor) else ""


def _for_saving(state_dict: dict[str, Any]) -> dict[str, Any]:
    suffixes, attached = _suffixes(), {}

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
            new, suffix = visit(old, f"{path}{key}."), _suffix(old, suffixes)
            if suffix and isinstance(value, list):
                new = {suffix.lstrip("."): old}
            elif suffix and not f"{path}{key}".endswith(suffix):  # async_save comes here twice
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
    suffixes = _suffixes()
    shard_counts = dict(match.groups() for match in map(_SHARD_KEY.fullmatch, saved) if match)
    for key, value in list(flat.items()):
        if not isinstance(value, Tensor):
            continue
        scales_key = f"{key}._extra_state"
        if scales_key in saved and scales_key not in flat:
            flat[scales_key] = extra_state.empty().resize_(saved[scales_key].size)
        extra_state.attach(value, flat.get(scales_key))
        if key in shard_counts:
            own_key = key + _suffix(value, suffixes)
            if own_key not in saved:
                raise ValueError(
                    f"{key} was saved in {shard_counts[key]} tensor-parallel shards, and the given "
                    "tensor is none of them. Load into the state dict of a model on a tp_group of "
                    "that size; a checkpoint for any size needs sharded_state_dict and load_sharded"
                )
            flat[own_key] = flat.pop(key)
        elif key.endswith("_extra_state") and type(value) is Tensor and value.dtype == torch.uint8:
            value.resize_(getattr(saved.get(key), "size", value.shape))


def install() -> None:
    from torch.distributed.checkpoint import DefaultLoadPlanner, state_dict_saver

    collect = state_dict_saver._stateful_to_state_dict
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

    state_dict_saver._stateful_to_state_dict = collect_for_saving
    DefaultLoadPlanner.set_up_planner = set_up_loading  # type: ignore[method-assign]
    Optimizer.state_dict = noted_state_dict  # type: ignore[method-assign]
