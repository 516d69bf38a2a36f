"""cuDNN's kernel: full or causal self-attention over whole sequences."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.backends.sdpa import common
from transformer_engine.pytorch.attention.interface import (
    UNBOUNDED,
    Gradients,
    Inputs,
    Outputs,
    Problem,
)
from transformer_engine.pytorch.runtime import torch_private

NAME = "sdpa_cudnn"
_LENGTH_STEP = 128  # cuDNN builds a plan for each new length, which is slow


def why_not(problem: Problem) -> str | None:
    if problem.device.type != "cuda" or torch.version.hip is not None:
        return "it needs an NVIDIA GPU"
    if torch.__version__ < "2.11":
        return "it needs PyTorch 2.11"
    if problem.packed or problem.padded or problem.left != UNBOUNDED or problem.right > 0:
        return "it has no ragged lengths or windows"
    if problem.max_q != problem.max_kv or problem.max_q % _LENGTH_STEP:
        return f"it takes equal lengths that are multiples of {_LENGTH_STEP}"
    if problem.training and problem.deterministic:
        return "its backward pass is not deterministic"
    if problem.scale <= 0:
        return "it needs a positive scale"
    can_use = torch.backends.cuda.can_use_cudnn_attention
    return problem.why_not_extras() or common.why_not_by_pytorch(can_use, problem)


def forward(problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor]:
    q, k, v = (x.transpose(1, 2) for x in inputs[:3])
    kernel, causal = torch_private.cudnn_attention, problem.right == 0
    out, lse = kernel(q, k, v, None, True, 0.0, causal, scale=problem.scale)[:2]
    return out.transpose(1, 2), lse.view(q.shape[:3]).contiguous()


@common.with_lse_gradient
def backward(problem: Problem, inputs: Inputs, outputs: Outputs) -> Gradients:
    out, lse, dout, _ = outputs
    if dout.stride() != out.stride():  # PyTorch's plan holds one layout for both
        dout = torch.empty_like(out).copy_(dout)
    tensors = [x.transpose(1, 2) for x in (dout, inputs.q, inputs.k, inputs.v, out)]
    no_seed = lse.new_empty((), dtype=torch.int64)
    gradients = torch_private.cudnn_attention_backward(
        *tensors,
        lse[..., None],
        philox_seed=no_seed,
        philox_offset=no_seed,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=problem.max_q,
        max_k=problem.max_kv,
        dropout_p=0.0,
        is_causal=problem.right == 0,
        scale=problem.scale,
    )
    return Gradients(*(x.transpose(1, 2) for x in gradients))
