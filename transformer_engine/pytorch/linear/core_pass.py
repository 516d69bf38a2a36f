"""Runs a dense layer or a group of experts as one call of the core for each pass.

Unless a layer is large, Python cannot describe and allocate its operands as fast as a GPU computes
them. `forward` and `backward` give the bits of their namesakes in `stepwise`, but save the copies
that they cast in one buffer. `pack` and `unpack` convert between the two forms of saved values.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from transformer_engine.common import fp8_as_mxfp8
from transformer_engine.common.activations import Activation
from transformer_engine.common.fields import spec_fields
from transformer_engine.common.library import WORKSPACE_ALIGNMENT, core
from transformer_engine.common.plan import PRECISIONS, LinearPlan
from transformer_engine.common.spec import CastSpec, round_up
from transformer_engine.pytorch.linear.arguments import BackwardInfo, WeightArgs
from transformer_engine.pytorch.linear.main_grad import (
    are_distinct,
    checked,
    placeholder_gradient,
    target_of,
)
from transformer_engine.pytorch.quant import Delayed, Norm, Operand, native
from transformer_engine.pytorch.quant.first_use import checked_backend
from transformer_engine.pytorch.quant.interface import draw_seed, storage_of
from transformer_engine.pytorch.quant.native.fields import (
    DTYPE_CODES,
    activation_fields,
    allocators,
    enter,
    matrix_fields,
    norm_fields,
    quantized_fields,
    vector_fields,
)
from transformer_engine.pytorch.quant.native.gemms import uses_cublaslt
from transformer_engine.pytorch.quant.routes import backend_for
from transformer_engine.pytorch.runtime.operators import is_plain
from transformer_engine.pytorch.runtime.streams import side_streams

if TYPE_CHECKING:
    from transformer_engine.common._core import LayerFields, PlanFields, StateFields


@functools.cache
def plan_fields(plan: LinearPlan, device: torch.device) -> PlanFields | None:
    """The plan as the core takes it, or None if the core cannot run it on this device."""
    has_gemms = backend_for(device).NAME == native.NAME and uses_cublaslt(device)
    if not has_gemms or plan.backward_override is not None:
        return None
    x, w, dy = map(spec_fields, (plan.x, plan.w, plan.dy))
    return x, w, dy, PRECISIONS.index(plan.precision)


def describe(
    x: Tensor,
    weights: Sequence[WeightArgs],
    infos: Sequence[BackwardInfo],
    offsets: Sequence[int] | None,
) -> LayerFields | None:
    """The layer as both of the core's passes take it, or None if only `stepwise` can run it."""
    plan, dx, dw, dbias = infos[0][:4]
    (n, k), quantized = weights[0].weight.shape, weights[0].copies is not None
    fields = None if plan is None or x.is_neg() else plan_fields(plan, x.device)
    rows = x.shape[0]
    if fields is None or rows * n * k == 0:
        return None
    for args, info in zip(weights, infos, strict=True):
        w = args.weight if args.copies is None else args.copies.row.data  # type: ignore[union-attr]
        is_alike = (args.copies is not None) == quantized and info.dw == dw and info.dbias == dbias
        if not is_alike or args.save_input or args.sharding or not is_plain(w) or w.is_neg():
            return None
    as_mxfp8_from = fp8_as_mxfp8.least_work(x.get_device())
    return (
        fields,
        as_mxfp8_from,
        n,
        k,
        offsets or (0, rows),
        quantized,
        dx is not None,
        dw is not None,
    )


def _delayed_fields(delayed: Delayed, index: int) -> StateFields:
    scales, amaxes, _, _, first_scales = delayed
    has_history = None if first_scales is None else first_scales(index)
    flag = 0 if has_history is None else has_history.data_ptr()
    return scales.data_ptr() + 4 * index, amaxes.data_ptr() + 4 * index, flag, 0


def _saved_values(memory: Any, weights: Sequence[WeightArgs], layer: LayerFields) -> list[Any]:
    """The buffer, and each weight's columnwise copy if the caller cast it."""
    offsets, quantized, wants_dx = layer[4:7]
    saved = [memory]
    if quantized and wants_dx:
        saved += [args.copies.col for args in weights if args.copies is not None]
    if memory is not None and len(weights) > 1:
        # A checkpoint compares the shapes that its two passes save, and the buffer's shape hides
        # the experts' row counts. This empty tensor makes it notice a different routing.
        saved.append(memory.new_empty(0, hash(tuple(offsets)) % 2**40))
    return saved


def forward(
    x: Tensor,
    weights: Sequence[WeightArgs],
    plan: LinearPlan,
    layer: LayerFields,
    dtype: torch.dtype,
    norm: Norm | None,
    activation: Activation | None,
) -> tuple[Tensor, list[Any]]:
    """Returns y and the saved values."""
    device, index, n, offsets = x.device, x.get_device(), layer[2], layer[4]
    checked_backend(device, plan.x, plan.precision)
    biases, groups = [], []  # a converted bias must live until its GEMM is queued
    for at, args in enumerate(weights):
        bias, copies, delayed = args.bias_as(dtype), args.copies, args.delayed
        x_state = w_state = None
        if delayed is not None and offsets[at] < offsets[at + 1]:
            x_state = _delayed_fields(delayed, delayed.index)
            w_state = _delayed_fields(delayed, delayed.index + 1) if copies is None else None
        if copies is None:
            w = matrix_fields(args.weight, index)
        else:
            w = quantized_fields(copies.row, index)  # type: ignore[arg-type]
        biases.append(bias)
        groups.append((w, 0 if bias is None else bias.data_ptr(), x_state, w_state))

    empty, allocate = allocators(index)
    y = empty((offsets[-1], n), (n, 1), dtype)
    streams = [enter(index)]
    if len(groups) > 1:
        streams += [stream.cuda_stream for stream in side_streams(device, len(groups))]
    memory = core.linear_fwd(
        layer,
        matrix_fields(x, index),
        norm and norm_fields(norm),
        activation and activation_fields(activation),
        (y.data_ptr(), DTYPE_CODES[dtype]),
        groups,
        allocate,
        streams,
    )
    return y, _saved_values(memory, weights, layer)


def can_read(saved: Sequence[Any], infos: Sequence[BackwardInfo], y: Tensor | None) -> bool:
    """False if a hook has wrapped a saved value, or a main_grad is a tensor subclass."""
    for value in (*saved, y):
        if value is not None and not is_plain(value.data if type(value) is Operand else value):
            return False
    for info in infos:
        if info.main_grad_of is not None and not is_plain(checked(info.main_grad_of)):
            return False
    return True


def backward(
    dy: Tensor,
    saved: Sequence[Any],
    infos: Sequence[BackwardInfo],
    layer: LayerFields,
    scales: Sequence[Delayed | None],
    activation: Activation | None,
    y: Tensor | None,
) -> list[Tensor | None]:
    """Returns dx, then dw and dbias for each weight in turn."""
    _, _, n, k, offsets, quantized, wants_dx, _ = layer
    dy, index = dy.resolve_neg(), dy.get_device()
    empty, allocate = allocators(index)
    dx = empty((offsets[-1], k), (k, 1), infos[0].dx) if wants_dx else None
    gradients, groups, seeds = [dx], [], []
    for at, info in enumerate(infos):
        weight, delayed, state = info.main_grad_of, scales[at], None
        if weight is None:
            dw = target = None if info.dw is None else empty((n, k), (k, 1), info.dw)
            beta = 0.0
        else:
            dw, (target, beta) = (
                placeholder_gradient(weight),
                target_of(weight, info.accumulation, dy),
            )
            torch.autograd.graph.increment_version(target)  # autograd cannot see a raw write
        dbias = None if info.dbias is None else empty((n,), (1,), info.dbias)
        if offsets[at] == offsets[at + 1]:
            pass  # an idle expert casts nothing
        elif delayed is not None:
            state = _delayed_fields(delayed, delayed.index)
        elif info.plan.dy.stochastic:  # type: ignore[union-attr]
            seeds.append(draw_seed(dy.device))
            state = 0, 0, 0, seeds[-1].data_ptr()
        w = quantized_fields(saved[1 + at], index) if quantized and wants_dx else None
        gradients += (dw, dbias)
        groups.append((w, vector_fields(target), beta, vector_fields(dbias), state))

    # A saved-tensor hook need not give back the same strides.
    memory = None if saved[0] is None else saved[0].contiguous()
    streams = [enter(index)]
    if len(groups) > 1 and are_distinct([info.main_grad_of for info in infos]):
        streams += [stream.cuda_stream for stream in side_streams(dy.device, len(groups))]
    core.linear_bwd(
        layer,
        matrix_fields(dy, index),
        activation and activation_fields(activation),
        None if y is None else matrix_fields(y, index),
        vector_fields(dx),
        groups,
        0 if memory is None else memory.data_ptr(),
        allocate,
        streams,
    )
    return gradients


def pack(saved: Sequence[Any], weights: Sequence[WeightArgs], layer: LayerFields) -> list[Any]:
    """Converts what `stepwise.forward` saved to what `forward` would have saved."""
    cast = saved[::2] if layer[5] else saved  # without the caller's copies of the weights
    tensors = [tensor for copy in cast if isinstance(copy, Operand) for tensor in copy.tensors()]
    pieces = [
        torch.nn.functional.pad(
            tensor.view(-1).view(torch.uint8), (0, -tensor.nbytes % WORKSPACE_ALIGNMENT)
        )
        for tensor in tensors
    ]
    return _saved_values(torch.cat(pieces) if pieces else None, weights, layer)


def _copy_at(
    memory: Tensor, start: int, spec: CastSpec, rows: int, cols: int
) -> tuple[Operand, int]:
    """The columnwise copy that begins at byte `start`, and the byte at which the next begins."""
    data_shape, scale_shape, scale_dtype, has_amax = storage_of(spec, rows, cols, True)
    parts = [(data_shape, torch.uint8), (scale_shape, scale_dtype), ((1,), torch.float32)]
    tensors = []
    for shape, dtype in parts[: 2 + has_amax]:
        size = math.prod(shape) * dtype.itemsize
        tensors.append(memory.narrow(0, start, size).view(dtype).view(shape))
        start += round_up(size, WORKSPACE_ALIGNMENT)
    amax = tensors[2] if has_amax else None
    return Operand(tensors[0], tensors[1], amax, spec, True, rows, cols), start


def unpack(saved: Sequence[Any], plan: LinearPlan, layer: LayerFields, dy: Tensor) -> list[Any]:
    """Converts what `forward` saved to what `stepwise.backward` reads."""
    _, _, n, k, offsets, quantized, wants_dx, wants_dw = layer
    memory: Any = None if saved[0] is None else saved[0].contiguous()
    values: list[Any] = []
    start = 0
    for at, (first, last) in enumerate(itertools.pairwise(offsets)):
        x: Any = None
        w = saved[1 + at] if quantized and wants_dx and first < last else None
        if wants_dw and first == last:
            x = dy.new_empty(0, k)
        elif wants_dw:
            x, start = _copy_at(memory, start, plan.x, last - first, k)
        if wants_dx and not quantized and first < last:
            w, start = _copy_at(memory, start, plan.w, n, k)
        values += (x, w)
    return values
