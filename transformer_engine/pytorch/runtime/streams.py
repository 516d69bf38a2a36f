"""Runs the experts of a group side by side.

One expert's GEMM leaves part of the GPU idle in its last wave, and its casts leave the tensor
cores idle. Other streams fill both.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from transformer_engine.pytorch.runtime.operators import is_traced

STREAMS = 4
_Result = TypeVar("_Result")


@functools.cache
def _streams_beside(caller: torch.cuda.Stream) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(caller.device) for _ in range(STREAMS)]


def side_streams(device: torch.device, count: int) -> list[torch.cuda.Stream]:
    """Up to `count` streams to fork from the current one; none off a GPU.

    Each calling stream has its own, so memory that one caller frees is not in use by another.
    """
    if device.type != "cuda":
        return []
    return _streams_beside(torch.cuda.current_stream(device))[:count]


def side_by_side(
    like: Tensor, count: int, work: Callable[[int], _Result], independent: bool = True
) -> list[_Result]:
    """Returns [work(0), work(1), ...], run on side streams that the current stream then joins."""
    if is_traced(like) or not like.is_cuda or count == 1 or not independent:
        return [work(index) for index in range(count)]
    current, streams = torch.cuda.current_stream(like.device), side_streams(like.device, count)
    start, results = current.record_event(), []
    for stream in streams:
        stream.wait_event(start)
    try:
        with torch.cuda.stream(streams[0]):
            for index in range(count):
                torch.cuda.set_stream(streams[index % len(streams)])
                results.append(work(index))
    finally:
        for stream in streams:
            current.wait_stream(stream)
    return results
