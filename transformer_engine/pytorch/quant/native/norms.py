"""The core's norms."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.library import core
from transformer_engine.pytorch.quant.interface import Norm, empty_norm_gradients
from transformer_engine.pytorch.quant.native.fields import (
    enter,
    matrix_fields,
    norm_fields,
    vector_fields,
)


def norm_statistics(x: Tensor, epsilon: float, norm: Norm) -> None:
    index, x = x.get_device(), x.resolve_neg()
    core.norm_statistics(matrix_fields(x, index), epsilon, norm_fields(norm), enter(index))


def norm_backward(dy: Tensor, x: Tensor, norm: Norm) -> list[Tensor]:
    index, x = x.get_device(), x.resolve_neg()
    dx, dgamma, *dbeta = gradients = empty_norm_gradients(x, norm)
    scratch = x.new_empty(core.norm_bwd_scratch_floats(*x.shape), dtype=torch.float32)
    core.norm_bwd(
        matrix_fields(dy, index),
        matrix_fields(x, index),
        norm_fields(norm),
        matrix_fields(dx, index),
        vector_fields(dgamma),
        vector_fields(dbeta[0] if dbeta else None),
        scratch.data_ptr(),
        enter(index),
    )
    return gradients
