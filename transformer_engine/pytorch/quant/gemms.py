"""gemm: a b^T of two quantized operands, whose lines both run along the reduction dimension."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_engine.pytorch.quant import operators
from transformer_engine.pytorch.quant.first_use import checked_backend
from transformer_engine.pytorch.quant.interface import Epilogue, Operand
from transformer_engine.pytorch.quant.reference.gemms import multiply
from transformer_engine.pytorch.runtime.operators import define, is_traced

_OPERANDS = f"{operators.operand_schema('a')}, {operators.operand_schema('b')}"


def _run_into(a: Operand, b: Operand, out: Tensor, precision: str, epilogue: Epilogue) -> None:
    checked_backend(out.device, a.spec, precision).gemm(a, b, out, precision, epilogue)


def _run(a: Operand, b: Operand, dtype: torch.dtype, precision: str, bias: Tensor | None) -> Tensor:
    out = torch.empty(a.lines, b.lines, dtype=dtype, device=a.data.device)
    _run_into(a, b, out, precision, Epilogue(bias))
    return out


def _operands(flat: tuple[Any, ...]) -> tuple[Operand, Operand]:
    return operators.unflatten(*flat[:4]), operators.unflatten(*flat[4:])


def _gemm_flat(dtype: torch.dtype, precision: str, bias: Tensor | None, *flat: Any) -> Tensor:
    return _run(*_operands(flat), dtype, precision, bias)


def _gemm_fake(dtype: torch.dtype, precision: str, bias: Tensor | None, *flat: Any) -> Tensor:
    a, _, a_columnwise, a_shape, _, _, b_columnwise, b_shape = flat
    out: Tensor = a[0].new_empty(a_shape[a_columnwise], b_shape[b_columnwise], dtype=dtype)
    return out


def _gemm_into_flat(
    out: Tensor, precision: str, bias: Tensor | None, alpha: float, beta: float, *flat: Any
) -> None:
    _run_into(*_operands(flat), out, precision, Epilogue(bias, alpha, beta))


_GEMM = define(
    f"gemm(ScalarType dtype, str precision, Tensor? bias, {_OPERANDS}) -> Tensor",
    _gemm_flat,
    _gemm_fake,
)
_GEMM_INTO = define(
    "gemm_into(Tensor(a!) out, str precision, Tensor? bias, float alpha, float beta, "
    f"{_OPERANDS}) -> ()",
    _gemm_into_flat,
    lambda *arguments: None,
)


def gemm(
    a: Operand, b: Operand, dtype: torch.dtype, precision: str, bias: Tensor | None = None
) -> Tensor:
    """a b^T + bias as a new [a.lines, b.lines] tensor. The bias is contiguous and has `dtype`."""
    if not (is_traced(a.data) or is_traced(b.data)):
        return _run(a, b, dtype, precision, bias)
    bias = None if bias is None else bias.detach()
    out: Tensor = _GEMM(dtype, precision, bias, *operators.flatten(a), *operators.flatten(b))
    return out


def gemm_into(a: Operand, b: Operand, out: Tensor, precision: str, epilogue: Epilogue) -> None:
    """out = alpha * a b^T + beta * out + bias, where `out` has contiguous rows."""
    if is_traced(out) or is_traced(b.data):
        _GEMM_INTO(out, precision, *epilogue, *operators.flatten(a), *operators.flatten(b))
    else:
        _run_into(a, b, out, precision, epilogue)
        torch.autograd.graph.increment_version(out)  # autograd cannot see a raw write


def _plain_into(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, alpha: float, beta: float
) -> None:
    if a.dtype == out.dtype:
        out.addmm_(a, b.T, beta=beta, alpha=alpha)
    elif out.is_cuda and out.dtype == torch.float32:
        torch.addmm(out, a, b.T, torch.float32, beta=beta, alpha=alpha, out=out)
    else:
        multiply(a.float(), b.float(), alpha, out, Epilogue(None, alpha, beta))
    if bias is not None:
        out.add_(bias)


_PLAIN_GEMM_INTO = define(
    "plain_gemm_into(Tensor a, Tensor b, Tensor(a!) out, Tensor? bias, float alpha, float beta) "
    "-> ()",
    _plain_into,
    lambda *arguments: None,
)


def plain_gemm_into(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    """`gemm_into` for high-precision matrices of one dtype, which `out` need not share."""
    (_PLAIN_GEMM_INTO if torch.compiler.is_compiling() else _plain_into)(a, b, out, *epilogue)
