"""Masks that hide nothing beyond the causal mask, the window and the lengths."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.backends.interface import FEW_QUERIES, Inputs, Problem
from transformer_engine.pytorch.attention.backends.visibility import Visibility


def hides_any(mask: Tensor, first: Tensor, end: Tensor) -> Tensor:
    """Whether `mask` [b, h, sq, skv] hides a key from `first` up to `end`, which are [b, sq].

    Any axis may be 1. The result is a boolean on the mask's device.
    """
    first, end = first[:, None, :, None], end[:, None, :, None]
    if mask.shape[3] == 1:
        return (mask & (first < end)).any()
    if mask.shape[2] == 1:  # running counts of the hidden keys keep the memory linear
        counts = torch.nn.functional.pad(mask.cumsum(3), (1, 0))
        return (counts.take_along_dim(end, 3) > counts.take_along_dim(first, 3)).any()
    keys = torch.arange(mask.shape[3], device=mask.device)
    return (mask & (keys >= first).logical_and_(keys < end)).any()


def has_redundant_mask(problem: Problem, inputs: Inputs) -> bool:
    """Whether a causal call may drop its mask, and so take a fused kernel.

    This waits for the GPU, as do the back ends that would apply the mask to that many queries.
    """
    mask = inputs.mask
    if mask is None or problem.right != 0 or problem.max_q <= FEW_QUERIES or not problem.max_kv:
        return False
    if problem.paged or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    lengths = (x if x is None else x.to(mask.device) for x in (inputs.lengths_q, inputs.lengths_kv))
    seen = Visibility(problem, Inputs(inputs.q, inputs.k, inputs.v, None, None, *lengths))
    return not hides_any(mask, seen.first, seen.end)
