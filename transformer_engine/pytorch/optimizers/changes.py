"""Keeps a master from overwriting values that were loaded or written into its weight.

Wherever a weight is not its rounded master, the master takes the weight's value. Comparing all
values in every step would slow a GPU's step, so there that happens when a version counter shows a
write, and in a CUDA graph, whose replays cannot look at one. No counter shows a write through a
plain tensor's `.data`. For those, one kernel probes a sample of all weights in each step.
"""

from __future__ import annotations

import importlib.util
import warnings
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from transformer_engine.pytorch.optimizers.masters import local
from transformer_engine.pytorch.tensor import QuantizedTensor
from transformer_engine.pytorch.tensor.values import QuantizedView, StandIn

_Row = tuple[int, int, int, int]  # of the kernel's table


def _stamp(param: Tensor) -> tuple[int, ...]:
    held = local(param)
    if isinstance(held, QuantizedTensor):
        held = next(iter(held._held().values()))
    return param._version, held._version, held.data_ptr()


def _adopt(weight: Tensor, master: Tensor) -> None:
    if isinstance(weight, QuantizedView):
        return  # its scales depend on values that this master does not have
    if isinstance(weight, QuantizedTensor):
        recast = weight.from_copies(weight._cast_alike(master), weight.shape, weight.dtype)
        rounded, values = (each.dequantize(dtype=torch.float32) for each in (recast, weight))
    else:
        rounded, values = master.to(weight.dtype), weight
    torch.where(rounded == values, master, values, out=master)


def _is_always_compared(weight: Tensor) -> bool:
    """The stamp of a quantized tensor shows every write."""
    return weight.is_cpu and not isinstance(weight, StandIn)


def _fits_kernel(weight: Tensor, master: Tensor) -> bool:
    is_plain = not isinstance(weight, StandIn) and weight.element_size() == 2
    is_flat = weight.is_contiguous() and master.is_contiguous()
    return is_plain and is_flat and weight.shape == master.shape


def _row(weight: Tensor, master: Tensor) -> _Row:
    return weight.data_ptr(), master.data_ptr(), weight.numel(), int(weight.dtype == torch.bfloat16)


def _launch(table: Tensor, exhaustive: bool) -> None:
    from transformer_engine.pytorch.optimizers import triton_masters as kernel

    with torch.cuda.device(table.device):
        kernel.adopt_changes[len(table), kernel.PROGRAMS](table, int(exhaustive))


class ChangeDetector:
    def __init__(self) -> None:
        self._stamps: dict[Tensor, tuple[int, ...]] = {}  # by parameter, after its last update
        self._tables: dict[torch.device, tuple[list[_Row], Tensor]] = {}
        self._captured: list[Tensor] = []  # the tables that CUDA graphs read
        self._has_kernel = importlib.util.find_spec("triton") is not None

    def adopt(self, masters: Mapping[Tensor, Tensor], capturing: bool) -> None:
        """`masters` holds the FP32 master of each parameter that is about to be updated."""
        for_kernel = defaultdict(list)
        written = False
        for param, whole_master in masters.items():
            weight, master = local(param), local(whole_master)
            is_suspect = capturing or self._stamps.get(param) != _stamp(param)
            if weight.is_cuda and _fits_kernel(weight, master):
                for_kernel[weight.device].append((weight, master))
                written |= is_suspect
            elif is_suspect or _is_always_compared(weight):
                _adopt(weight, master)
        for device, pairs in for_kernel.items():
            rows = [_row(*pair) for pair in pairs]
            if not self._run_kernel(device, rows, written, capturing) and written:
                for pair in pairs:
                    _adopt(*pair)

    def note_update(self, masters: Mapping[Tensor, Tensor]) -> None:
        self._stamps.update((param, _stamp(param)) for param in masters)

    def forget_updates(self) -> None:
        """Makes the next step compare all values, as it must after masters were loaded."""
        self._stamps.clear()

    def _run_kernel(
        self, device: torch.device, rows: list[_Row], exhaustive: bool, capturing: bool
    ) -> bool:
        """False if it cannot run."""
        known_rows, table = self._tables.get(device, ([], None))
        if not self._has_kernel or (capturing and rows != known_rows):
            return False
        if table is None or rows != known_rows:
            table = torch.tensor(rows, device="cpu").pin_memory().to(device, non_blocking=True)
            self._tables[device] = rows, table
        if capturing:
            self._captured.append(table)
        try:
            _launch(table, exhaustive)
        except Exception as error:  # Triton needs a C compiler, for one
            self._has_kernel = False
            warnings.warn(
                "FusedAdam cannot run its Triton kernel, so it will overwrite what is written to "
                f"a weight through `.data`; write under torch.no_grad() instead. Triton: {error}",
                stacklevel=2,
            )
        return self._has_kernel
