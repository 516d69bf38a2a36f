"""Runs the experts of a group side by side.

One expert's product leaves part of the GPU idle in its last wave, and its casts leave the tensor
cores idle. Other streams fill both.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from transformer_engine.pytorch.runtime.operators import is_traced

STREAMS = 4
_Result = TypeVar("_Result")


@functools.cache
def _streams_beside(caller: torch.cuda.Stream) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(caller.device) for _ in range(STREAMS)]


@contextlib.contextmanager
def forked(device: torch.device, count: int) -> Iterator[list[torch.cuda.Stream]]:
    """Up to `count` streams, whose work comes after the current stream's so far, before its rest.

    Each calling stream has helpers of its own, so memory that one frees is not in use on another.
    """
    current = torch.cuda.current_stream(device)
    streams, start = _streams_beside(current)[:count], current.record_event()
    for stream in streams:
        stream.wait_event(start)
    try:
        yield streams
    finally:
        for stream in streams:
            current.wait_stream(stream)


def side_by_side(
    like: Tensor, count: int, work: Callable[[int], _Result], independent: bool = True
) -> list[_Result]:
    """[work(0), work(1), ...], on `forked` streams."""
    if is_traced(like) or not like.is_cuda or count == 1 or not independent:
        return [work(index) for index in range(count)]
    results = []
    with forked(like.device, count) as streams, torch.cuda.stream(streams[0]):
        for index in range(count):
            torch.cuda.set_stream(streams[index % len(streams)])
            results.append(work(index))
    return results
