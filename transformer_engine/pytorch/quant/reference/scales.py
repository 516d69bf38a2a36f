"""The update of delayed scales."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from transformer_engine.pytorch.quant.interface import AmaxHistory


def amax_of(past: Tensor, most_recent: bool) -> Tensor:
    """Returns each history's amax. It skips earlier overflows, which would freeze the scale."""
    return past[:, 0] if most_recent else past.nan_to_num(posinf=0).amax(1).maximum(past[:, 0])


def scale_for(amax: Tensor, scale: Tensor, target: float) -> Tensor:
    # `number / tensor` would be a reciprocal and a multiplication, which rounds twice.
    quotient = torch.full_like(amax, target) / amax
    return torch.where(amax < torch.inf, quotient.clamp(max=torch.finfo(torch.float32).max), scale)


def update_with(
    histories: Sequence[AmaxHistory], choose: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """`choose` makes the new scales from the history, newest amax at step 0, and the old scales."""
    scales, amaxes, pasts = zip(*histories, strict=True)
    scale, past = torch.cat(scales), torch.cat(pasts)
    used = past[:, 0].clamp_(min=torch.cat(amaxes)) > 0
    scale = torch.where(used, choose(past, scale.clone()), scale).float()
    past = torch.where(used[:, None], past.roll(-1, 1), past)
    past[:, 0] = 0

    sizes = [len(tensor) for tensor in scales]
    torch._foreach_copy_([*scales, *pasts], [*scale.split(sizes), *past.split(sizes)])
    torch._foreach_zero_(amaxes)


def update_scales(histories: Sequence[AmaxHistory], most_recent: bool, target: float) -> None:
    update_with(histories, lambda past, scale: scale_for(amax_of(past, most_recent), scale, target))
