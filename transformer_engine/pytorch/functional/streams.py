"""Runs the experts of a group side by side.

One expert's product leaves part of the GPU idle in its last wave, and its casts leave the tensor
cores idle. Other streams fill both.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from transformer_engine.pytorch.kernels import is_traced

STREAMS = 4
_Result = TypeVar("_Result")


@functools.cache
def _streams_beside(caller: torch.cuda.Stream) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(caller.device) for _ in range(STREAMS)]


def side_by_side(
    like: Tensor, count: int, work: Callable[[int], _Result], independent: bool = True
) -> list[_Result]:
    """[work(0), work(1), ...], after all that is queued on the current stream and before the rest.

    Each calling stream has helpers of its own, so memory that one frees is not in use on another.
    """
    if is_traced(like) or not like.is_cuda or count == 1 or not independent:
        return [work(index) for index in range(count)]
    with torch.cuda.device(like.device):
        current = torch.cuda.current_stream()
        streams, start = _streams_beside(current)[:count], current.record_event()
        for stream in streams:
            stream.wait_event(start)
        results = []
        try:
            for index in range(count):
                torch.cuda.set_stream(streams[index % len(streams)])
                results.append(work(index))
        finally:
            torch.cuda.set_stream(current)
            for stream in streams:
                current.wait_stream(stream)
    return results
