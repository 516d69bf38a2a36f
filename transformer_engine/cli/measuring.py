"""Timing that needs no framework."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Mapping

Step = Callable[[], object]


def interleaved_medians(
    steps: Mapping[str, Step],
    seconds_per_call: Callable[[Step, int], float],
    rounds: int,
    burst: float,
) -> dict[str, float]:
    """The median time of each step, from bursts of about `burst` seconds.

    The steps take turns in shuffled order, since a GPU at its power limit changes its clock with
    what ran before.
    """
    calls = {name: max(1, round(burst / seconds_per_call(step, 2))) for name, step in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(steps), len(steps)):
            samples[name].append(seconds_per_call(steps[name], calls[name]))
    return {name: statistics.median(values) for name, values in samples.items()}
