"""The operator library, and how specs and operands cross it.

The dispatcher costs as much as a small kernel, so eager code calls a back end directly. Operators
serve whatever must see each call: the compiler, dispatch modes, tensor subclasses and meta tensors.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch.backends.interface import Operand, check_operand

_NAMESPACE = "transformer_engine"
_LIBRARY = torch.library.Library(_NAMESPACE, "DEF")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values."""
    return type(tensor) in _PLAIN_TYPES and not tensor.is_meta


def is_traced(tensor: Tensor) -> bool:
    """Whether a call on this tensor must go through its operator."""
    return (
        torch.compiler.is_compiling()
        or not is_plain(tensor)
        or torch._C._len_torch_dispatch_stack() > 0
    )


def define(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag
) -> Callable[..., Any]:
    """Registers an operator for every device, with the function that gives its output shapes."""
    # Kernels read operands through raw pointers, so the compiler must not restride them.
    name = _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, *tags))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_NAMESPACE}::{name}", fake, lib=_LIBRARY)
    operator: Callable[..., Any] = getattr(getattr(torch.ops, _NAMESPACE), name).default
    return operator


def spec_to_text(spec: CastSpec) -> str:
    return ",".join([repr(field) for field in spec])


@functools.cache
def spec_from_text(text: str) -> CastSpec:
    spec = CastSpec(*ast.literal_eval(text))
    spec.validate()
    return spec


def operand_from(
    tensors: Sequence[Tensor], spec: CastSpec, columnwise: bool, rows: int, cols: int
) -> Operand:
    amax = tensors[2] if len(tensors) > 2 else None
    return Operand(tensors[0], tensors[1], amax, spec, columnwise, rows, cols)


def operand_schema(name: str) -> str:
    """The arguments that `flatten` fills."""
    return f"Tensor[] {name}, str {name}_spec, bool {name}_columnwise, SymInt[] {name}_shape"


def flatten(operand: Operand) -> tuple[list[Tensor], str, bool, list[int]]:
    shape = [operand.rows, operand.cols]
    return operand.tensors(), spec_to_text(operand.spec), operand.columnwise, shape


def unflatten(tensors: Sequence[Tensor], spec: str, columnwise: bool, shape: list[int]) -> Operand:
    operand = operand_from(tensors, spec_from_text(spec), columnwise, shape[0], shape[1])
    check_operand(operand)
    return operand
