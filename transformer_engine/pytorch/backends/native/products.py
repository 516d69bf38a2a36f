"""The core's products."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.library import HOST, core, facts_of
from transformer_engine.common.plan import PRECISIONS
from transformer_engine.pytorch.backends.interface import Epilogue, Operand
from transformer_engine.pytorch.backends.native.casts import decode
from transformer_engine.pytorch.backends.native.fields import enter, matrix_fields, quantized_fields
from transformer_engine.pytorch.backends.reference.products import multiply, tensor_scale

_ALIGNMENT = 256
# cuBLASLt's 32 MiB and the scratch memory of a small product, which then takes a single call.
_USUAL_WORKSPACE = 36 << 20


def _through_cublaslt(
    a: Operand, b: Operand, out: Tensor, precision: str, epilogue: Epilogue
) -> None:
    index = out.get_device()
    bias, alpha, beta = epilogue
    # cuBLAS sees every matrix transposed, so its A is our b.
    product = (
        not b.columnwise,
        a.columnwise,
        quantized_fields(b, index),
        quantized_fields(a, index),
        matrix_fields(out, index),
        0 if bias is None else bias.data_ptr(),
        alpha,
        beta,
        PRECISIONS.index(precision),
    )
    size, stream = _USUAL_WORKSPACE, enter(index)
    while True:
        # PyTorch's allocator keeps streams and captured graphs apart, so this is theirs alone.
        workspace = torch.empty(size + _ALIGNMENT, dtype=torch.uint8, device=out.device)
        address = workspace.data_ptr()
        needed = core.gemm(*product, address + -address % _ALIGNMENT, size, stream)
        if needed <= size:
            return
        size = needed
        del workspace


def gemm(a: Operand, b: Operand, out: Tensor, precision: str, epilogue: Epilogue) -> None:
    if out.is_cuda or facts_of(HOST).compute_capability != 0:
        _through_cublaslt(a, b, out, precision, epilogue)
    else:
        scale = tensor_scale(a, b, epilogue.alpha)
        multiply(decode(a, torch.float32), decode(b, torch.float32), scale, out, epilogue)
