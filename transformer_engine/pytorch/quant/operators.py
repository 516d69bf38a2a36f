"""How specs, plans and operands are passed to operators, which take tensors and plain values."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Sequence

from torch import Tensor

from transformer_engine.common.plan import LinearPlan, Mixed
from transformer_engine.common.spec import CastSpec, stored_extents
from transformer_engine.pytorch.quant.interface import Operand, check_operand


def spec_to_text(spec: CastSpec) -> str:
    # The compiler makes symbols of the integers in a spec that comes with an argument of the
    # compiled function. `index` turns them back into constants.
    fields = [f if isinstance(f, (str, bool, float)) else operator.index(f) for f in spec]
    return ",".join([repr(field) for field in fields])


@functools.cache
def spec_from_text(text: str) -> CastSpec:
    spec = CastSpec(*ast.literal_eval(text))
    spec.validate()
    return spec


def plan_to_text(plan: LinearPlan | None) -> str:
    if plan is None:
        return ""
    specs = [spec_to_text(plan.x), spec_to_text(plan.w), spec_to_text(plan.dy)]
    text, mixed = ";".join([*specs, plan.precision]), plan.mixed
    if mixed is None:
        return text
    flags = ["x" if mixed.dequantizes_x else "", "w" if mixed.dequantizes_w else ""]
    return "|".join([text, *[plan_to_text(each) for each in plan.gemms()], *flags])


@functools.cache
def plan_from_text(text: str) -> LinearPlan | None:
    if not text:
        return None
    own, *parts = text.split("|")
    x, w, dy, precision = own.split(";")
    plan = LinearPlan(spec_from_text(x), spec_from_text(w), spec_from_text(dy), precision)
    if not parts:
        return plan
    fprop, dgrad, wgrad = map(plan_from_text, parts[:3])
    return plan._replace(mixed=Mixed(fprop, dgrad, wgrad, bool(parts[3]), bool(parts[4])))


def operand_from(
    tensors: Sequence[Tensor], spec: CastSpec, columnwise: bool, rows: int, cols: int
) -> Operand:
    amax = tensors[2] if len(tensors) > 2 else None
    rows, cols = stored_extents(spec, rows, cols, columnwise)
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
