"""The one autograd function behind every linear layer.

It runs a chain, [norm] dense [activation dense], or a group of dense layers on consecutive rows. A
norm or an activation in a chain is computed by the cast of the product that follows it, and an
activation's gradient by the cast of the dy that it becomes, so neither is ever stored. Where
ranks share a layer of a chain, `sharded_product` puts collectives around its products.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.activations import Activation
from transformer_engine.common.plan import LinearPlan
from transformer_engine.pytorch.linear import dense, experts, saving
from transformer_engine.pytorch.linear.dense import Dense, Note, Wanted
from transformer_engine.pytorch.linear.main_grad import Handle, passed_over
from transformer_engine.pytorch.linear.norm import Normalization, normalize
from transformer_engine.pytorch.quant import WIDE_DTYPES, Norm, norm_backward, norm_of, place
from transformer_engine.pytorch.quant.reference.activations import apply as activate
from transformer_engine.pytorch.runtime import torch_context

__all__ = ["Dense", "Normalization", "activate", "linear"]


class _Job(NamedTuple):
    layers: Sequence[Dense]
    plan: LinearPlan | None
    dtype: torch.dtype
    norm: Normalization | None
    activation: Activation | None
    # In a group, layer i takes the rows from bounds[i] to bounds[i + 1].
    bounds: Sequence[int] | None


_FIRST_WEIGHT = 4  # among the function's arguments
_WAY_OUT = (
    "run it under autocast(enabled=False). GroupedLinear, fuse_wgrad_accumulation and quantized "
    "weights have this limit there too"
)


def _wanted(layer: Dense, dx: torch.dtype | None, needs: Sequence[bool], index: int) -> Wanted:
    at = _FIRST_WEIGHT + 2 * index
    dbias = layer.bias.dtype if needs[at + 1] and layer.bias is not None else None
    return Wanted(dx, layer.weight.dtype if needs[at] else None, dbias)


def _chain_forward(
    job: _Job, x: Tensor, needs: Sequence[bool]
) -> tuple[Tensor, list[Any], list[Note]]:
    """The output; what each layer keeps, three values apiece, then what a norm keeps; the notes."""
    norm = None
    if job.norm is not None:
        gamma, beta, epsilon, centred, zero_centered = job.norm
        gamma, beta = gamma.contiguous(), beta if beta is None else beta.contiguous()
        norm = norm_of(x, gamma, beta, epsilon, centred, zero_centered)
    kept: list[Any] = []
    notes = []
    for index, layer in enumerate(job.layers):
        dx = x.dtype if any(needs[: _FIRST_WEIGHT + 2 * index]) else None
        producer = (norm, None) if index == 0 else (None, job.activation)
        y, x_kept, w_kept, note = dense.forward(
            x, layer, job.plan, job.dtype, _wanted(layer, dx, needs, index), *producer
        )
        # The gradient of a norm or an activation needs its input.
        produced = producer[0] is not None or producer[1] is not None
        kept += (x_kept, w_kept, x if produced and dx is not None else None)
        notes.append(note)
        x = y
    if norm is not None:
        kept += (norm.mean, norm.rstd, norm.gamma, norm.beta)
    return x, kept, notes


def _for_this_pass(ctx: Any, notes: list[Note]) -> list[Note]:
    """A pass that does not ask for a weight's gradient must leave its main_grad alone."""
    if torch.compiler.is_compiling() or not ctx.accumulates:
        return notes
    unasked = passed_over(ctx)
    return [
        note._replace(main_grad_of=None) if id(note.main_grad_of) in unasked else note
        for note in notes
    ]


def _chain_backward(ctx: Any, dy: Tensor, kept: list[Any]) -> list[Tensor | None]:
    notes = _for_this_pass(ctx, ctx.notes)
    count = len(notes)
    gradients: list[Tensor | None] = [None] * (2 * count)
    activation = y = None
    for index in reversed(range(count)):
        note, (x_kept, w_kept, x) = notes[index], kept[3 * index : 3 * index + 3]
        kept[3 * index : 3 * index + 3] = None, None, None  # the next layer reuses their memory
        dy, gradients[2 * index], gradients[2 * index + 1] = dense.backward(
            dy, x_kept, w_kept, note, note.gradient_scales(), None, activation, y
        )
        if dy is None:
            return [None, None, None, *gradients]
        activation, y = ctx.activation, x
    if y is None:
        return [dy, None, None, *gradients]
    mean, rstd, gamma, beta = kept[3 * count :]
    return [*norm_backward(dy, y, Norm(mean, rstd, gamma, beta, ctx.zero_centered)), *gradients]


def _forward(job: _Job, x: Tensor, needs: Sequence[bool]) -> tuple[Tensor, list[Any], Any]:
    if job.bounds is None:
        return _chain_forward(job, x, needs)
    dx = x.dtype if needs[1] else None
    wanted = [_wanted(layer, dx, needs, index) for index, layer in enumerate(job.layers)]
    return experts.forward(x, job.layers, job.plan, job.dtype, wanted, job.bounds)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, x: Tensor, *parameters: Tensor | None) -> Tensor:
        """`parameters` shows autograd the job's gamma and beta, then its weights and biases."""
        y, kept, notes = _forward(job, x, ctx.needs_input_grad)
        saving.save(ctx, kept)
        ctx.notes, ctx.activation, ctx.grouped = notes, job.activation, job.bounds is not None
        ctx.accumulates = any(layer.accumulation is not None for layer in job.layers)
        ctx.zero_centered = job.norm is not None and job.norm.zero_centered_gamma
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "create_graph=True needs a second derivative, which a quantized layer does not "
                f"have; {_WAY_OUT}"
            )
        if not torch.compiler.is_compiling() and dy._is_zerotensor():
            dy = torch.zeros(dy.shape, dtype=dy.dtype, device=dy.device)  # that kind has no memory
        kept = saving.restore(ctx)
        if ctx.grouped:
            notes, bounds, width, batch = ctx.notes
            group = experts.Group(_for_this_pass(ctx, notes), bounds, width, batch)
            dx, *gradients = experts.backward(dy, kept, group)
            return (None, dx, None, None, *gradients)
        if len(ctx.notes) > 1 and not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained
        return (None, *_chain_backward(ctx, dy, kept))


# `apply` without its Python wrapper, which only serves transforms that are refused below.
_apply_eagerly = super(torch.autograd.Function, _Linear).apply


def _check_vector(name: str, vector: Tensor | None, size: int, device: torch.device) -> None:
    if vector is not None and (vector.shape != (size,) or vector.device != device):
        raise ValueError(
            f"{name} is {list(vector.shape)} on {vector.device}; expected [{size}] on {device}"
        )


def _parameters_of(job: _Job, x: Tensor) -> list[Tensor | None]:
    """Checked, since parameters can be reassigned and native code reads what it is pointed at."""
    device, width = x.device, x.shape[1]
    parameters: list[Tensor | None] = [None, None]
    if job.norm is not None:
        parameters = [job.norm.gamma, job.norm.beta]
        _check_vector("layer_norm_weight", job.norm.gamma, width, device)
        _check_vector("layer_norm_bias", job.norm.beta, width, device)
    height = job.layers[0].weight.shape[0]
    for layer in job.layers:
        weight = layer.weight
        if x.layout != torch.strided or weight.layout != torch.strided:
            raise TypeError(f"inp is {x.layout} and weight is {weight.layout}; both must be dense")
        if job.bounds is None:
            height = weight.shape[0]
        if weight.shape != (height, width) or weight.device != device:
            raise ValueError(
                f"a weight is {list(weight.shape)} on {weight.device}; expected "
                f"[{height}, {width}] on {device}"
            )
        _check_vector("bias", layer.bias, height, device)
        parameters += (weight, layer.bias)
        if job.bounds is None:
            width = height if job.activation is None else job.activation.output_width(height)
    for parameter in parameters if job.plan is not None else ():
        if parameter is not None and parameter.dtype not in WIDE_DTYPES:
            raise TypeError(
                f"a parameter has dtype {parameter.dtype}; expected float32, float16 or bfloat16"
            )
    return parameters


def _distinct(parameters: list[Tensor | None]) -> list[Tensor | None]:
    """The compiler takes no tensor twice in one function, so a tied one comes again as a view."""
    distinct: list[Tensor | None] = []
    for parameter in parameters:
        tied = parameter is not None and any(parameter is other for other in distinct)
        distinct.append(
            parameter.view_as(parameter) if parameter is not None and tied else parameter
        )
    return distinct


def _tokens_after_sharding(job: _Job, x: Tensor) -> Sequence[int]:
    tokens: Sequence[int] = x.shape[:-1]
    for layer in job.layers:
        if layer.sharding is not None:
            tokens = layer.sharding.output_tokens(tokens, x.device)
    return tokens


def _apply(job: _Job, x: Tensor) -> Tensor:
    compiling = torch.compiler.is_compiling()
    if not compiling:
        torch_context.refuse_transforms("a quantized layer", _WAY_OUT)
    matrix = x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
    parameters = _parameters_of(job, matrix)
    tokens: Sequence[int] | None = None
    if job.layers[0].sharding is not None or job.layers[-1].sharding is not None:
        tokens = _tokens_after_sharding(job, x)
    y: Tensor
    if torch.is_grad_enabled():
        run = _Linear.apply if compiling else _apply_eagerly
        y = run(job, matrix, *(_distinct(parameters) if compiling else parameters))
    else:
        y = _forward(job, matrix, [False] * (2 + len(parameters)))[0]
    for layer in job.layers if compiling else ():
        if isinstance(layer.accumulation, Handle) and layer.accumulation.zero is not None:
            y = y + layer.accumulation.zero
    return y if x.dim() == 2 else y.view(*(tokens or x.shape[:-1]), y.shape[1])


def _unfused(x: Tensor, layer: Dense, plan: LinearPlan | None, dtype: torch.dtype) -> Tensor:
    if plan is None and layer.scaling is not None:
        layer.scaling.calibrate(layer.product, x, layer.weight)
    if plan is None and not layer.packed and layer.accumulation is None and layer.sharding is None:
        return torch.nn.functional.linear(x, layer.weight, layer.bias)
    return _apply(_Job([layer], plan, dtype, None, None, None), x)


def _watched_group(x: Tensor, y: Tensor, layers: Sequence[Dense], splits: Sequence[int]) -> Tensor:
    inputs, outputs = (torch.atleast_2d(t).flatten(0, -2).split(list(splits)) for t in (x, y))
    parts = [
        part if layer.watcher is None else layer.watcher(rows, part)
        for layer, rows, part in zip(layers, inputs, outputs, strict=True)
    ]
    return torch.cat(parts).view(y.shape)


def linear(
    x: Tensor,
    layers: Sequence[Dense],
    plan: LinearPlan | None,
    dtype: torch.dtype,
    norm: Normalization | None = None,
    activation: Activation | None = None,
    splits: Sequence[int] | None = None,
) -> Tensor:
    """The layers along x's last axis, with a result in `dtype`. Without a plan nothing is cast.

    They follow one another, after `norm` and with `activation` between them. With `splits`, which
    goes with neither, each instead takes that many of x's rows.
    """
    if plan is not None:
        plan = place(plan, x.device)
    if splits is not None:
        if plan is None and layers[0].scaling is not None:
            for layer, rows in zip(
                layers, torch.atleast_2d(x).flatten(0, -2).split(list(splits)), strict=True
            ):
                layers[0].scaling.calibrate(layer.product, rows, layer.weight)
        y = _apply(_Job(layers, plan, dtype, None, None, [0, *itertools.accumulate(splits)]), x)
        return y if layers[0].watcher is None else _watched_group(x, y, layers, splits)
    keeps_inputs = plan is None or plan.backward_override is not None
    if not (keeps_inputs or any(layer.keep_input or layer.watcher for layer in layers)):
        return _apply(_Job(layers, plan, dtype, norm, activation, None), x)

    # Backward or a watcher needs each product's input in high precision, so nothing is fused.
    if norm is not None:
        x = normalize(x, norm, x.dtype)
    for index, layer in enumerate(layers):
        if index > 0 and activation is not None:
            x = activate(x, activation)
        y = _unfused(x, layer, plan, dtype)
        x = y if layer.watcher is None else layer.watcher(x, y)
    return x
