"""The delayed scales of a GroupedLinear, as other libraries arrange them in checkpoints."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from transformer_engine.pytorch.module.extra_state import Stored
from transformer_engine.pytorch.quant.delayed.amax_history import (
    FORWARD_ENTRIES,
    GRADIENT_ENTRIES,
    fitted,
    fresh,
)
from transformer_engine.pytorch.quant.interface import AmaxHistory

_ENTRIES = (FORWARD_ENTRIES, GRADIENT_ENTRIES)


def _regrouped(stored: Stored, runs: Sequence[int]) -> Stored:
    """Takes each side as so many runs of entries, and interleaves them."""

    def interleave(entries: Tensor, count: int) -> Tensor:
        return torch.unflatten(entries, 0, (count, -1)).transpose(0, 1).flatten(0, 1).contiguous()

    forward, gradient = (
        AmaxHistory(*(interleave(entries, count) for entries in history))
        for history, count in zip(stored[:2], runs, strict=True)
    )
    return Stored(forward, gradient, stored.hybrid)


def _has_our_order(stored: Stored) -> bool:
    """No layer casts its y, so the third entry of each expert has an empty history."""
    return not stored.forward.past[FORWARD_ENTRIES - 1 :: FORWARD_ENTRIES].any()


def in_our_order(stored: Stored) -> Stored:
    """Some versions of Transformer Engine list all x, then all w, then all y, not each expert's."""
    other = _regrouped(stored, _ENTRIES)
    return other if _has_our_order(other) and not _has_our_order(stored) else stored


def joined(parts: Sequence[Stored | None], first_expert: int) -> Stored | None:
    """A layer's scales from the entry that Megatron saves for each of its experts.

    From us it got the whole layer's scales for each entry. That layer may have had another number
    of experts, so an expert's place there follows from its number among those of all ranks.
    """
    known = [part for part in parts if part is not None]
    if not known:
        return None
    steps, cpu = max(part.forward.past.shape[1] for part in known), torch.device("cpu")

    def own(part: Stored | None, expert: int, side: int) -> AmaxHistory:
        count = _ENTRIES[side]
        if part is None:
            return fresh(count, steps, cpu)
        history = fitted(part.gradient if side else part.forward, steps, cpu)
        return AmaxHistory(*(t.split(count)[expert % part.gemms] for t in history))

    def side_of_all(side: int) -> AmaxHistory:
        each = [own(part, expert, side) for expert, part in enumerate(parts, first_expert)]
        return AmaxHistory(*map(torch.cat, zip(*each, strict=True)))

    stored = Stored(side_of_all(0), side_of_all(1), known[0].hybrid)
    # Megatron cuts Transformer Engine's scales as if all x came first, whichever order they have.
    uncut = _regrouped(stored, [len(parts)] * 2)
    return uncut if _has_our_order(uncut) and not _has_our_order(stored) else stored
