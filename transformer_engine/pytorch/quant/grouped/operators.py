"""How the operators of grouped passes give results of which some are missing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def with_placeholders(results: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor of bools stands for it."""
    return tuple(like.new_empty(0, dtype=torch.bool) if t is None else t for t in results)


def without_placeholders(results: Sequence[Tensor]) -> list[Any]:
    return [None if t.dtype == torch.bool else t for t in results]


def detached(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if t is None else t.detach() for t in tensors]
