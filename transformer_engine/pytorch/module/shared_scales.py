"""One NVFP4 tensor scale for the weights that an inference server multiplies as one matrix.

A server joins q, k and v, or gate and up, and keeps one global scale for the result. A model is
served as it was trained only if training casts each of them with the amax of all.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from transformer_engine.pytorch.tensor import NVFP4Tensor

# The names of such layers within their parent.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("q_lin", "k_lin", "v_lin"),
    ("to_q", "to_k", "to_v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
)
_FAMILIES = {name: family for family in _FUSED for name in family}

# The other layers' tables of parameters. They follow a weight that is replaced, and unlike the
# layers themselves they make no reference cycle.
Peers = tuple[dict[str, Any], ...]


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    """The sets of two or more among these layers that a server joins."""
    groups: dict[tuple[object, ...], list[str]] = {}
    for name in names:
        parent, _, child = name.rpartition(".")
        if child in _FAMILIES:
            groups.setdefault((parent, _FAMILIES[child]), []).append(name)
    return [group for group in groups.values() if len(group) > 1]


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
