"""Keeps a master from overwriting values that were loaded or written into its weight.

Wherever a weight is not its rounded master, the master takes the weight's value. Version counters
miss writes through a plain tensor's `.data`, so every step compares every value. On a GPU one
Triton kernel does that for all 16-bit weights, which spares three launches for each.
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
from transformer_engine.pytorch.tensor.values import QuantizedView

_Row = tuple[int, int, int, int]  # of the kernel's table


def _stamp(param: Tensor, weight: QuantizedTensor) -> tuple[int, ...]:
    """Changes with every write to a quantized weight, through `.data` too."""
    codes = next(iter(weight._held().values()))
    return param._version, codes._version, codes.data_ptr()


def _adopt(weight: Tensor, master: Tensor) -> None:
    if isinstance(weight, QuantizedView):
        return  # its scales depend on values that this master does not have
    if isinstance(weight, QuantizedTensor):
        recast = weight.from_copies(weight._cast_alike(master), weight.shape, weight.dtype)
        rounded, values = (each.dequantize(dtype=torch.float32) for each in (recast, weight))
    else:
        rounded, values = master.to(weight.dtype), weight
    torch.where(rounded == values, master, values, out=master)


def _fits_kernel(weight: Tensor, master: Tensor) -> bool:
    is_plain = not isinstance(weight, QuantizedView) and weight.element_size() == 2
    is_flat = weight.is_contiguous() and master.is_contiguous()
    return weight.is_cuda and is_plain and is_flat and weight.shape == master.shape


def _row(weight: Tensor, master: Tensor) -> _Row:
    return weight.data_ptr(), master.data_ptr(), weight.numel(), int(weight.dtype == torch.bfloat16)


class ChangeDetector:
    def __init__(self) -> None:
        self._stamps: dict[Tensor, tuple[int, ...]] = {}  # of quantized weights, once updated
        self._tables: dict[torch.device, tuple[list[_Row], Tensor]] = {}
        self._captured: list[Tensor] = []  # the tables that CUDA graphs read
        self._has_kernel = importlib.util.find_spec("triton") is not None

    def adopt(self, masters: Mapping[Tensor, Tensor], capturing: bool) -> None:
        """`masters` holds the FP32 master of each parameter that is about to be updated."""
        for_kernel = defaultdict(list)
        for param, whole_master in masters.items():
            weight, master = local(param), local(whole_master)
            if isinstance(weight, QuantizedTensor):
                if capturing or self._stamps.get(param) != _stamp(param, weight):
                    _adopt(weight, master)
            elif _fits_kernel(weight, master):
                for_kernel[weight.device].append((weight, master))
            else:
                _adopt(weight, master)
        for device, pairs in for_kernel.items():
            if not self._run_kernel(device, [_row(*pair) for pair in pairs], capturing):
                for pair in pairs:
                    _adopt(*pair)

    def note_update(self, masters: Mapping[Tensor, Tensor]) -> None:
        for param in masters:
            if isinstance(weight := local(param), QuantizedTensor):
                self._stamps[param] = _stamp(param, weight)

    def forget_updates(self) -> None:
        """Makes the next step compare all values, as it must after masters were loaded."""
        self._stamps.clear()

    def _run_kernel(self, device: torch.device, rows: list[_Row], capturing: bool) -> bool:
        """Returns False if the kernel cannot run."""
        known_rows, table = self._tables.get(device, ([], None))
        if not self._has_kernel or (capturing and rows != known_rows):
            return False
        if table is None or rows != known_rows:
            table = torch.tensor(rows, device="cpu").pin_memory().to(device, non_blocking=True)
            self._tables[device] = rows, table
        if capturing:
            self._captured.append(table)
        try:
            from transformer_engine.pytorch.optimizers import triton_masters

            with torch.cuda.device(device):
                triton_masters.adopt_changes[len(table), triton_masters.PROGRAMS](table)
        except Exception as error:  # Triton needs a C compiler, for one
            self._has_kernel = False
            warnings.warn(f"FusedAdam is slower without its Triton kernel: {error}", stacklevel=2)
        return self._has_kernel
