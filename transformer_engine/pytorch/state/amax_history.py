"""Delayed scales, the amaxes they come from, and the step from one to the other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.plan import ScaleUpdate

_FLOAT_MAX = torch.finfo(torch.float32).max


class AmaxHistory:
    """The scales of several tensors. A graph holds their addresses, so all changes are in place.

    Attributes:
        scale: what each tensor's next cast multiplies by.
        amax: each tensor's largest magnitude since the last update.
        past: [tensors, steps]. Step 0 is zero between updates; the others run from old to new.
    """

    def __init__(self, scale: Tensor, amax: Tensor, past: Tensor) -> None:
        self.scale, self.amax, self.past = scale, amax, past

    @classmethod
    def fresh(cls, tensors: int, steps: int, device: torch.device) -> AmaxHistory:
        zeros = torch.zeros(tensors, dtype=torch.float32, device=device)
        return cls(zeros + 1, zeros, zeros.new_zeros(tensors, steps))

    @property
    def amax_history(self) -> Tensor:
        """`past` as Transformer Engine lays it out."""
        return self.past.T

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.scale, self.amax, self.past

    def fitted(self, steps: int, device: torch.device) -> AmaxHistory:
        """On that device, with the newest steps that fit. What need not change is shared."""
        scale, amax, past = (tensor.to(device) for tensor in self.tensors())
        if steps != past.shape[1]:
            kept = min(steps, past.shape[1]) - 1
            past = torch.nn.functional.pad(past[:, past.shape[1] - kept :], (steps - kept, 0))
        return AmaxHistory(scale, amax, past)


def _new_scales(past: Tensor, scale: Tensor, rule: ScaleUpdate, largest: float) -> Tensor:
    amax: Tensor
    if callable(rule.amax_algorithm):
        amax = rule.amax_algorithm(past.T)
    else:
        amax = past.amax(1) if rule.amax_algorithm == "max" else past[:, 0]
    if rule.scale_algorithm is not None:
        chosen: Tensor = rule.scale_algorithm(amax, scale.clone(), largest, rule.recipe())
        return chosen
    # `number / tensor` would be a reciprocal and a product, which rounds twice.
    quotient = torch.full_like(amax, largest * 2.0**-rule.margin).div_(amax)
    return torch.where(amax < torch.inf, quotient.clamp_(max=_FLOAT_MAX), scale)


def _spans_ranks(group: Any) -> bool:
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size(group) > 1
    )


def update(histories: Sequence[AmaxHistory], rule: ScaleUpdate, largest: float, group: Any) -> None:
    """One step for histories of one length and device, in as many launches as one would take.

    A tensor whose amax is still zero was not cast, or was all zero, and is left as it is.
    """
    scales, amaxes, pasts = zip(*(history.tensors() for history in histories), strict=True)
    scale, amax, past = torch.cat(scales), torch.cat(amaxes), torch.cat(pasts)
    if rule.reduce and _spans_ranks(group):
        torch.distributed.all_reduce(amax, torch.distributed.ReduceOp.MAX, group)
    used = past[:, 0].clamp_(min=amax) > 0
    scale = torch.where(used, _new_scales(past, scale, rule, largest), scale).float()
    past = torch.where(used[:, None], past.roll(-1, 1), past)
    past[:, 0] = 0

    sizes = [len(tensor) for tensor in scales]
    torch._foreach_copy_([*scales, *pasts], [*scale.split(sizes), *past.split(sizes)])
    torch._foreach_zero_(amaxes)
