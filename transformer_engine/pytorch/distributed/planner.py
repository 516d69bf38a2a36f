"""Checkpoints of tensor-parallel models that load on a group of any size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from transformer_engine.pytorch.module.extra_state import attached_to
from transformer_engine.pytorch.module.tensor_parallel import TensorParallelModule

LoadPlanner = DefaultLoadPlanner


def _as_part_of_the_whole(key: str, part: Tensor, owner: TensorParallelModule) -> Tensor:
    if type(part) is not torch.nn.Parameter:
        raise NotImplementedError(
            f"sharded_state_dict does not support {key}, which is a {type(part).__name__} as well "
            "as tensor-parallel; save the model itself, which loads on a tp_group of the same size"
        )
    if owner.has_unequal_runs:
        raise NotImplementedError(
            f"sharded_state_dict does not support {key}, whose Q, K and V differ in size; set "
            "qkv_weight_interleaved=True or fuse_qkv_params=False"
        )
    marks, local = vars(part), part.detach()
    dim, runs = marks["partition_dim"], marks["partition_stride"]
    if runs > 1:
        local, dim = torch.unflatten(local, dim, (runs, -1)), dim + 1
    if not owner.is_split:
        return local
    mesh = DeviceMesh.from_group(owner.group_in_use(), local.device.type)
    return DTensor.from_local(local, mesh, [Shard(dim)])


def sharded_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    """`model.state_dict()`, with each tensor-parallel parameter as a DTensor on its memory.

    One whose whole is several runs, such as [gate; up], gets a leading axis for them.
    """
    state = model.state_dict()
    for prefix, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, TensorParallelModule):
            continue
        for key, parameter in module.named_parameters(
            prefix, recurse=False, remove_duplicate=False
        ):
            if getattr(parameter, "tensor_model_parallel", False):
                if key not in state:
                    raise ValueError(f"model's state dict has no {key}; pass it without wrappers")
                state[key] = _as_part_of_the_whole(key, parameter, module)
    return state


def load_sharded(model: torch.nn.Module, **arguments: Any) -> None:
    """Loads what was saved as {"model": sharded_state_dict(model)}, on any number of ranks.

    The arguments, such as `checkpoint_id`, are those of torch.distributed.checkpoint.load.
    """
    state = sharded_state_dict(model)
    load({"model": state}, **arguments)  # parameters are written in place
    scales = {
        key: value
        for key, value in state.items()
        if key.endswith("_extra_state") or attached_to(value) is not None
    }
    model.load_state_dict(scales, strict=False)
