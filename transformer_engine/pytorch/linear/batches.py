"""Runs one function of casts and products for many members that differ only in their row counts.

`run_sequence` would describe each member's arguments and allocate its results, which takes longer
than a small expert's kernels. Here the arguments are described once, results go where they are
told, and each member is the recording for its row count with a list of addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import methodcaller
from typing import Any

import torch

from transformer_engine.pytorch.linear.members import UNRECORDABLE, Members
from transformer_engine.pytorch.linear.recording import BUNDLES, Recording
from transformer_engine.pytorch.linear.recordings import RECORDINGS
from transformer_engine.pytorch.linear.sequences import Kernels
from transformer_engine.pytorch.quant.interface import Operand, draw_seed
from transformer_engine.pytorch.quant.native.fields import enter, index_of
from transformer_engine.pytorch.quant.native.gemms import aligned_address
from transformer_engine.pytorch.runtime.operators import is_traced
from transformer_engine.pytorch.runtime.streams import STREAMS, forked

_Function = Callable[..., Sequence[Any]]


def _replaced(arguments: Sequence[Any], replace: Callable[[Members], Any]) -> list[Any]:
    replaced = []
    for argument in arguments:
        if isinstance(argument, Members):
            replaced.append(replace(argument))
        elif type(argument) in BUNDLES:
            replaced.append(type(argument)(*_replaced(argument, replace)))
        else:
            replaced.append(argument)
    return replaced


def _run_usually(
    function: _Function, arguments: Sequence[Any], results: Sequence[Members | None], index: int
) -> None:
    made = function(Kernels, *_replaced(arguments, methodcaller("member", index)))
    for value, result in zip(made, results, strict=True):
        if result is None:
            continue
        target = result.member(index)
        if isinstance(target, Operand):
            for into, source in zip(target.tensors(), value.tensors(), strict=True):
                into.copy_(source)
        else:
            target.copy_(value)


def _launch(
    recordings: Sequence[Recording], buffers: Sequence[Sequence[int]], device: torch.device
) -> None:
    lanes = min(STREAMS, len(recordings)) if device.type == "cuda" else 1
    # All this memory belongs to the calling stream, which waits for the others.
    sizes = [max(each.scratch_bytes for each in recordings[lane::lanes]) for lane in range(lanes)]
    memory = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
    scratch = list(map(aligned_address, memory))
    seeds = [[draw_seed(device) for _ in range(each.seeds)] for each in recordings]

    def run(streams: Sequence[int]) -> None:
        for index, recording in enumerate(recordings):
            own = [*buffers[index], *map(torch.Tensor.data_ptr, seeds[index])]
            recording.run(own, scratch[index % lanes], streams[index % lanes])

    if lanes == 1:
        return run([enter(index_of(device))])
    with forked(device, lanes) as streams:
        run([stream.cuda_stream for stream in streams])


def run_batch(
    function: _Function,
    counts: Sequence[int],
    arguments: Sequence[Any],
    results: Sequence[Members | None],
) -> None:
    """function(Kernels, *arguments) for each member, with what it returns put into `results`.

    All tensors are inside `Members`, the first argument is `Rows`, and its device has recordings.
    Members run side by side, and what they write to must be 16-byte aligned.
    """
    parts: list[Members] = []
    forms: list[Hashable] = []

    def describe(part: Members) -> Hashable:
        parts.append(part)
        forms.append(part.form())
        return forms[-1]

    first = arguments[0].matrix
    key, known = None, None
    if not is_traced(first):
        key = (function, first.device, *_replaced((*arguments, *results), describe))
        known = RECORDINGS.by_form.get(key)

    if known is None:
        for index in range(len(counts)):
            _run_usually(function, arguments, results, index)
        if key is not None and UNRECORDABLE not in forms:
            RECORDINGS.admit(key)
        return

    for index, count in enumerate(counts):
        if count not in known:
            own = _replaced(arguments, methodcaller("member", index))
            RECORDINGS.add(known, count, Recording(function, own, first.device))
    columns = [column for part in parts for column in part.addresses()]
    _launch([known[count] for count in counts], list(zip(*columns, strict=True)), first.device)
