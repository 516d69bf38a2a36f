"""Draws the shards of a weight differently on ranks that are seeded alike and have no tracker.

Equal shards would get equal gradients for ever. So each is drawn from a seed that comes from the
default stream, plus the rank. The default stream moves on alike on all ranks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Generator, Tensor

_SAMPLE = 16  # values that show whether a weight is still the one that was drawn


class Guess(NamedTuple):
    """A shard that was drawn before its layer had a group, for the rank it would likely get."""

    seed: int
    rank: int
    dtype: torch.dtype  # in another one, the same seed may give other values
    first_values: list[float]

    def still_holds(self, weight: Tensor) -> bool:
        """Whether nothing was loaded since. The weight may have been rounded to 16 bits."""
        if hasattr(weight, "device_mesh"):
            return False  # under FSDP2, the ranks that hold its parts could not agree
        pairs = zip(first_values(weight), self.first_values, strict=False)
        tolerance = max(map(abs, self.first_values), default=0) * 2**-7
        return tolerance > 0 and all(abs(now - then) <= tolerance for now, then in pairs)


def first_values(weight: Tensor) -> list[float]:
    own = getattr(weight, "_local_tensor", weight)  # under FSDP2
    values: list[float] = own.detach().flatten()[:_SAMPLE].tolist()
    return values


def likely_rank(group: Any, size: int) -> int:
    """The rank in `group`. Until there is one, neighbouring ranks are taken to form it."""
    if group is not None:
        return int(group.rank())
    return dist.get_rank() % size if dist.is_available() and dist.is_initialized() else 0


def _default_generators(device: torch.device) -> list[Generator]:
    """An init method may draw on the CPU for a weight that is on a GPU."""
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [*on_gpu, torch.default_generator]


def draw(
    weight: Tensor, init_method: Callable[[Tensor], object], rank: int, seed: int | None = None
) -> int | None:
    """Returns the seed, or None if `init_method` drew nothing. A given seed moves no stream."""
    generators = _default_generators(weight.device)
    before = afterwards = [generator.get_state() for generator in generators]
    if seed is None:
        seed = int(torch.randint(2**62, (), device=generators[0].device))
        afterwards = [generator.get_state() for generator in generators]
    seeded = [generator.manual_seed(seed + rank).get_state() for generator in generators]
    drew = False
    try:
        init_method(weight)
        drew = not all(map(torch.equal, seeded, (each.get_state() for each in generators)))
    finally:
        for generator, state in zip(generators, afterwards if drew else before, strict=True):
            generator.set_state(state)
    return seed if drew else None
