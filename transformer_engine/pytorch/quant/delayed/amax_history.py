"""Makes, resizes and updates the histories that delayed scales come from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.plan import ScaleUpdate
from transformer_engine.pytorch.quant.interface import AmaxHistory
from transformer_engine.pytorch.quant.reference import scales
from transformer_engine.pytorch.quant.routes import backend_for
from transformer_engine.pytorch.runtime.operators import is_traced

# Transformer Engine's entries for each GEMM: x, w and y; then dy and dx. y and dx stay unused.
FORWARD_ENTRIES, GRADIENT_ENTRIES = 3, 2


def fresh(tensors: int, steps: int, device: torch.device) -> AmaxHistory:
    zeros = torch.zeros(tensors, dtype=torch.float32, device=device)
    return AmaxHistory(zeros + 1, zeros, zeros.new_zeros(tensors, steps))


def fitted(history: AmaxHistory, steps: int, device: torch.device) -> AmaxHistory:
    """On that device, with the newest steps that fit. What need not change is shared."""
    scale, amax, past = (tensor.to(device) for tensor in history)
    if steps != past.shape[1]:
        kept = min(steps, past.shape[1]) - 1
        past = torch.nn.functional.pad(past[:, past.shape[1] - kept :], (steps - kept, 0))
    return AmaxHistory(scale, amax, past)


def spans_ranks(group: Any) -> bool:
    """Whether a process group, or without one the default group, has several ranks."""
    distributed = torch.distributed
    is_set_up = distributed.is_available() and distributed.is_initialized()
    return is_set_up and distributed.get_world_size(group) > 1


def update(histories: Sequence[AmaxHistory], rule: ScaleUpdate, largest: float) -> None:
    """One step for histories of one length and device. `largest` is that of their FP8 format."""
    find_amax, find_scale = rule.amax_algorithm, rule.scale_algorithm
    most_recent, target = find_amax == "most_recent", largest * 2.0**-rule.margin

    def choose(past: Tensor, scale: Tensor) -> Tensor:
        amax = find_amax(past.T) if callable(find_amax) else scales.amax_of(past, most_recent)
        if find_scale is None:
            return scales.scale_for(amax, scale, target)
        chosen: Tensor = find_scale(amax, scale, largest, rule.recipe())
        return chosen

    first = histories[0].scale
    if callable(find_amax) or find_scale is not None or is_traced(first):
        scales.update_with(histories, choose)
    else:
        backend_for(first.device).update_scales(histories, most_recent, target)
