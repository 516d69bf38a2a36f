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
def _streams_of(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(STREAMS)]


def side_by_side(like: Tensor, count: int, work: Callable[[int], _Result]) -> list[_Result]:
    """[work(0), work(1), ...], after all that is queued on the current stream and before the rest.

    So memory that one stream frees is never in use on another.
    """
    if is_traced(like) or not like.is_cuda or count == 1:
        return [work(index) for index in range(count)]
    with torch.cuda.device(like.device):
        current, streams = torch.cuda.current_stream(), _streams_of(like.device)[:count]
        start = current.record_event()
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
