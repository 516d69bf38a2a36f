"""Records a sequence of casts and products, to run it again as one call of the core."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.library import HOST, core
from transformer_engine.common.spec import CastSpec, round_up
from transformer_engine.pytorch.backends.interface import (
    Epilogue,
    Operand,
    Quantized,
    draw_seed,
    empty_operand,
)
from transformer_engine.pytorch.backends.native.fields import (
    enter,
    gemm_call,
    index_of,
    quantize_call,
)
from transformer_engine.pytorch.backends.native.products import ALIGNMENT, aligned_address

# What PyTorch's compiled code allocates with. It skips the dispatcher, and takes half the time.
_empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class _Placeholder:
    """Stands for a tensor while recording. Its address is a buffer's number and an offset."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self._strides = strides or (max(self.shape[-1], 1), 1)[-len(self.shape) :]
        self._address = 0

    def place(self, buffer: int, offset: int = 0) -> None:
        self._address = ((buffer + 1) << core.PROGRAM_OFFSET_BITS) + offset

    def stride(self) -> Sequence[int]:
        return self._strides

    def data_ptr(self) -> int:
        return self._address


class _Recorder:
    """Has the `quantize` and `gemm` of `kernels`, and notes what they would do."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.index = device, index_of(device)
        self.made: list[_Placeholder] = []
        self.seeds: list[Any] = []
        # (whether it is a product, a function that describes it once addresses are known)
        self.calls: list[tuple[bool, Callable[[], Any]]] = []

    def _empty(self, *shape: int, dtype: torch.dtype, device: torch.device) -> Any:
        self.made.append(_Placeholder(shape, dtype))
        return self.made[-1]

    def quantize(self, x: Tensor, spec: CastSpec, row: bool = True, col: bool = True) -> Quantized:
        def empty(columnwise: bool) -> Operand:
            return empty_operand(spec, x.shape[0], x.shape[1], columnwise, self.device, self._empty)

        copies = Quantized(empty(False) if row else None, empty(True) if col else None)
        first, second = copies if row else (copies.col, None)
        if first is not None:
            if spec.stochastic:
                self.seeds.append(_Placeholder((1,), torch.int64))
            seed = self.seeds[-1] if spec.stochastic else None
            call = functools.partial(quantize_call, x, first, second, seed, self.index)
            self.calls.append((False, call))
        return copies

    def gemm(
        self, a: Operand, b: Operand, dtype: torch.dtype, precision: str, bias: Tensor | None = None
    ) -> Tensor:
        out: Tensor = self._empty(a.lines, b.lines, dtype=dtype, device=self.device)
        call = functools.partial(gemm_call, a, b, out, precision, Epilogue(bias), self.index)
        self.calls.append((True, call))
        return out


class Recording:
    """What `function(recorder, *tensors)` does, for tensors of these shapes, strides and types.

    The function returns tensors that its casts and products made, or None. All its other tensors
    share one allocation with the products' workspace.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        tensors: Sequence[Tensor | None],
        device: torch.device,
    ) -> None:
        recorder = _Recorder(device)
        inputs = [
            None if t is None else _Placeholder(t.shape, t.dtype, t.stride()) for t in tensors
        ]
        outputs = function(recorder, *inputs)
        self._outputs = [o and (o.shape, o.stride(), o.dtype) for o in outputs]
        self._device, self._index, self._seeds = device, recorder.index, len(recorder.seeds)

        own_buffers = [p for p in (*inputs, *outputs, *recorder.seeds) if p is not None]
        for buffer, placeholder in enumerate(own_buffers):
            placeholder.place(buffer)
        self._temporaries = 0
        for placeholder in recorder.made:
            if placeholder not in own_buffers:
                placeholder.place(len(own_buffers), self._temporaries)
                size = math.prod(placeholder.shape) * placeholder.dtype.itemsize
                self._temporaries += round_up(size, ALIGNMENT)

        calls = [(is_product, describe()) for is_product, describe in recorder.calls]
        sizes = [core.gemm_workspace_size(call) for is_product, call in calls if is_product]
        self._workspace = max(sizes, default=0)
        self._program = core.Program([call for _, call in calls])

    def _empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def __call__(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        index = self._index
        on_current_gpu = index != HOST and index == torch._C._cuda_getDevice()
        empty = _empty_on_current_gpu if on_current_gpu else self._empty
        outputs = [output and empty(*output) for output in self._outputs]
        seeds = [draw_seed(self._device) for _ in range(self._seeds)]
        memory = empty((self._temporaries + self._workspace + ALIGNMENT,), (1,), torch.uint8)
        address = aligned_address(memory)
        buffers = [t.data_ptr() for t in (*tensors, *outputs, *seeds) if t is not None]
        buffers.append(address)
        self._program.run(buffers, address + self._temporaries, self._workspace, enter(index))
        return outputs
