"""Operations on lists of tensors, in Apex's calling convention.

Each takes a chunk size, which it ignores, and an integer `noop_flag`, which it sets to 1 if it
meets a NaN or an infinity. None of them synchronises.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")
_Lists = Sequence[Sequence[Tensor]]
_CHUNK_SIZE = 65536


def multi_tensor_applier(
    op: Callable[..., _Result], noop_flag_buffer: Tensor, tensor_lists: _Lists, *args: object
) -> _Result:
    return op(_CHUNK_SIZE, noop_flag_buffer, tensor_lists, *args)


def _check_lists(tensor_lists: _Lists, count: int) -> None:
    shapes = [[tensor.shape for tensor in tensors] for tensors in tensor_lists]
    if len(shapes) != count or any(other != shapes[0] for other in shapes):
        raise ValueError(f"tensor_lists must be {count} list(s) of tensors with matching shapes")


def _norms(tensors: Sequence[Tensor], order: float, device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros(0, dtype=torch.float32, device=device)
    return torch.stack(torch._foreach_norm(list(tensors), order, dtype=torch.float32))


def _flag_non_finite(noop_flag: Tensor, values: Tensor) -> None:
    noop_flag.masked_fill_(~values.isfinite().all(), 1)


@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """The FP32 norm of one list, of shape [1], and that of each tensor if `per_tensor`."""
    _check_lists(tensor_lists, 1)
    norms = _norms(tensor_lists[0], 2, noop_flag.device)
    total = torch.linalg.vector_norm(norms).view(1)
    _flag_non_finite(noop_flag, total)
    return total, norms if per_tensor else norms[:0]


@torch.no_grad()
def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: float | Tensor
) -> None:
    """Writes the first list times `scale`, computed in FP32, to the second. They may be one."""
    _check_lists(tensor_lists, 2)
    sources, targets = tensor_lists
    filled = [source for source in sources if source.numel()]
    _flag_non_finite(noop_flag, _norms(filled, math.inf, noop_flag.device))
    if isinstance(scale, Tensor):
        scale = scale.reshape(())
    in_place = []
    for source, target in zip(sources, targets, strict=True):
        if source is target and source.dtype == torch.float32:
            in_place.append(source)
        else:
            target.copy_(source.float() * scale)
    if in_place:
        torch._foreach_mul_(in_place, scale)


multi_tensor_scale_tensor = multi_tensor_scale
