"""The block scales of folded MXFP8, which docs/numerics.md defines."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.spec import ANCHOR_GAP, ANCHOR_QUANTILE, FOLDED_RANGE, STRAY_QUANTILE

_ABOVE_ALL = 1000  # sorts zero blocks last


def fold_scales(codes: Tensor) -> Tensor:
    """Raises the E8M0 codes [lines, blocks] to their line's. Outlier blocks keep their own."""
    padded = torch.nn.functional.pad(codes.int(), (0, 1))
    ordered = padded.masked_fill(padded == 0, _ABOVE_ALL).sort(1).values
    count = (padded > 0).sum(1, keepdim=True)
    rank = torch.arange(padded.shape[1], device=codes.device)
    before_gap = ordered.diff(dim=1, append=ordered[:, -1:]) >= ANCHOR_GAP
    can_anchor = rank >= torch.where(before_gap, count // STRAY_QUANTILE, count // ANCHOR_QUANTILE)
    anchor = ordered.masked_fill(~can_anchor, _ABOVE_ALL).amin(1, keepdim=True)
    line = padded.masked_fill(padded > anchor + FOLDED_RANGE, 0).amax(1, keepdim=True)
    return torch.maximum(codes, line.clamp(1, 253).to(codes.dtype))
