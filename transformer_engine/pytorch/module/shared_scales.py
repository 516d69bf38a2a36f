"""One NVFP4 tensor scale for the weights that an inference server multiplies as one matrix.

A server joins q, k and v, or gate and up, and keeps one global scale for the result. A model is
served as it was trained only if training casts each of them with the amax of all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from transformer_engine.pytorch.tensor import NVFP4Tensor

# The other layers' tables of parameters. They follow a weight that is replaced, and unlike the
# layers themselves they make no reference cycle.
Peers = tuple[dict[str, Any], ...]


def amax_of(weights: Sequence[Tensor]) -> Tensor:
    """The largest magnitude in them, as an FP32 scalar. NaN stays."""
    maxima = [
        weight._amax_rowwise[0]
        if isinstance(weight, NVFP4Tensor) and weight._amax_rowwise is not None
        else torch.linalg.vector_norm(weight.detach(), torch.inf, dtype=torch.float32)
        for weight in weights
    ]
    amax: Tensor = maxima[0]
    for other in maxima[1:]:
        amax = torch.maximum(amax, other.to(amax.device))
    return amax


def peer_weights(peers: Peers, shards: bool = False) -> list[Tensor]:
    """Those that are at hand. Of one that is sharded now, `shards` takes this rank's part."""
    weights: list[Any] = [table.get("weight") for table in peers]
    if shards:
        weights = [getattr(weight, "_local_tensor", weight) for weight in weights]
    kinds = (Tensor, Parameter, NVFP4Tensor)
    return [w for w in weights if type(w) in kinds and w.numel() > 0 and not w.is_meta]


def _sharded_amax(weights: list[Any], like: Tensor) -> Tensor:
    """The amax of DTensors that are sharded alike, rounded as FSDP2 will round their values."""
    shards = [weight._local_tensor for weight in weights if weight._local_tensor.numel() > 0]
    amax = amax_of(shards or [like.new_zeros(1)]).to(like.device, like.dtype).float().reshape(1)
    for dim, placement in enumerate(weights[0].placements):
        if not placement.is_replicate():
            dist.all_reduce(amax, dist.ReduceOp.MAX, weights[0].device_mesh.get_group(dim))
    return amax[0]


def peers_amax(peers: Peers, weight: Tensor) -> Tensor | None:
    """The amax of the peers of a layer that is about to cast `weight`, on that weight's device.

    Where FSDP2 gathers layers one by one, the peers are sharded now, and the ranks exchange it.
    """
    whole = peer_weights(peers)
    if len(whole) < len(peers):
        weights: list[Any] = [table.get("weight") for table in peers]
        if sharded := [peer for peer in weights if hasattr(peer, "placements")]:
            whole.append(_sharded_amax(sharded, weight))
    return amax_of(whole).to(weight.device) if whole else None
