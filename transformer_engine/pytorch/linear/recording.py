"""Records a sequence of casts and products, to run it again as one call of the core."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.library import HOST, core
from transformer_engine.common.spec import CastSpec, round_up
from transformer_engine.pytorch.quant.interface import (
    NO_FUSION,
    Delayed,
    Epilogue,
    Fusion,
    Norm,
    Operand,
    Quantized,
    draw_seed,
    empty_copies,
)
from transformer_engine.pytorch.quant.native.fields import (
    enter,
    gemm_call,
    index_of,
    quantize_call,
    scratch_for,
)
from transformer_engine.pytorch.quant.native.gemms import ALIGNMENT, aligned_address
from transformer_engine.pytorch.runtime import torch_private

# The arguments, besides tensors, that are searched for tensors.
BUNDLES = frozenset((Delayed, Fusion, Norm, Operand))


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
    """Has the functions of `Kernels`, and notes what they would do."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.index = device, index_of(device)
        self.made: list[_Placeholder] = []
        self.seeds: list[Any] = []
        # (whether it is a product, a function that describes it once addresses are known)
        self.calls: list[tuple[bool, Callable[[], Any]]] = []

    def _empty(self, *shape: int, dtype: torch.dtype, device: torch.device) -> Any:
        self.made.append(_Placeholder(shape, dtype))
        return self.made[-1]

    def empty_vector(self, like: Tensor, size: int, dtype: torch.dtype) -> Tensor:
        vector: Tensor = self._empty(size, dtype=dtype, device=self.device)
        return vector

    def quantize(
        self,
        x: Tensor,
        spec: CastSpec,
        row: bool = True,
        col: bool = True,
        fusion: Fusion = NO_FUSION,
    ) -> Quantized:
        rows, cols = x.shape[0], fusion.output_width(x.shape[1])
        copies = empty_copies(spec, rows, cols, row, col, self.device, self._empty)
        if row or col:
            if spec.stochastic:
                self.seeds.append(_Placeholder((1,), torch.int64))
            seed = self.seeds[-1] if spec.stochastic else None
            scratch = scratch_for(x, spec, fusion, self._empty, self.device)
            call = functools.partial(quantize_call, x, copies, seed, fusion, scratch, self.index)
            self.calls.append((False, call))
        return copies

    def gemm_into(
        self, a: Operand, b: Operand, out: Tensor, precision: str, epilogue: Epilogue
    ) -> None:
        call = functools.partial(gemm_call, a, b, out, precision, epilogue, self.index)
        self.calls.append((True, call))

    def gemm(
        self, a: Operand, b: Operand, dtype: torch.dtype, precision: str, bias: Tensor | None = None
    ) -> Tensor:
        out: Tensor = self._empty(a.lines, b.lines, dtype=dtype, device=self.device)
        self.gemm_into(a, b, out, precision, Epilogue(bias))
        return out


def _stand_in(argument: Any, placeholders: list[_Placeholder]) -> Any:
    """The argument with a placeholder for each of its tensors."""
    if isinstance(argument, Tensor):
        placeholders.append(_Placeholder(argument.shape, argument.dtype, argument.stride()))
        return placeholders[-1]
    if type(argument) in BUNDLES:
        return type(argument)(*(_stand_in(field, placeholders) for field in argument))
    return argument


class Recording:
    """What `function(recorder, *arguments)` does, for tensors of these shapes, strides and types.

    The function returns tensors and operands that it made, or None. All its other tensors share
    one allocation with the products' workspace.
    """

    def __init__(
        self, function: Callable[..., Sequence[Any]], arguments: Sequence[Any], device: torch.device
    ) -> None:
        recorder = _Recorder(device)
        inputs: list[_Placeholder] = []
        results = function(recorder, *(_stand_in(argument, inputs) for argument in arguments))
        # For each result: where its tensors are among the outputs, and an operand's other fields.
        self._results: list[tuple[int, int, list[Any] | None]] = []
        outputs: list[Any] = []
        for result in results:
            first, fields = len(outputs), None
            if isinstance(result, Operand):
                outputs += result.tensors()
                fields = list(result[len(outputs) - first :])
            elif result is not None:
                outputs.append(result)
            self._results.append((first, len(outputs), fields))
        self._outputs = [(output.shape, output.stride(), output.dtype) for output in outputs]
        self._device, self._index, self.seeds = device, recorder.index, len(recorder.seeds)

        own_buffers = [*inputs, *outputs, *recorder.seeds]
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
        self.scratch_bytes = self._temporaries + self._workspace + ALIGNMENT

    def run(self, buffers: Iterable[int], scratch: int, stream: int) -> None:
        """With the addresses of the arguments' tensors, the results' and the seeds, in order."""
        workspace = scratch + self._temporaries
        self._program.run([*buffers, scratch], workspace, self._workspace, stream)

    def _empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        """`tensors` are those among the arguments, in order."""
        index = self._index
        on_current_gpu = index != HOST and index == torch_private.cuda_current_device()
        empty = torch_private.empty_strided_cuda if on_current_gpu else self._empty
        outputs = list(itertools.starmap(empty, self._outputs))
        seeds = [draw_seed(self._device) for _ in range(self.seeds)] if self.seeds else ()
        memory = empty((self.scratch_bytes,), (1,), torch.uint8)
        buffers = map(Tensor.data_ptr, (*tensors, *outputs, *seeds))
        self.run(buffers, aligned_address(memory), enter(index))

        results: list[Any] = []
        for first, last, fields in self._results:
            if fields is None:
                results.append(outputs[first] if first < last else None)
            else:
                results.append(Operand._make(outputs[first:last] + fields))
        return results
