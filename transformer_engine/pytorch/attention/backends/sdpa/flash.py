"""PyTorch's FlashAttention-2 kernel: windows, ragged lengths and dropout, aligned bottom right."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.backends.sdpa import common
from transformer_engine.pytorch.attention.backends.visibility import Rows, rows_of
from transformer_engine.pytorch.attention.interface import (
    UNBOUNDED,
    Gradients,
    Inputs,
    Outputs,
    Problem,
)
from transformer_engine.pytorch.runtime import torch_private

NAME = "sdpa_flash"
_MOST_SEQUENCES = 65535 // 2  # a grid axis, shared with the gaps between them


def why_not(problem: Problem) -> str | None:
    if problem.device.type != "cuda":
        return "it needs a GPU"
    ragged = problem.packed or problem.padded
    square = not ragged and problem.max_q == problem.max_kv
    windowed = problem.left != UNBOUNDED or problem.right > 0
    if torch.version.hip is not None and (windowed or problem.dropout or not square):
        return "on ROCm it takes equal lengths, without windows or dropout"
    if (windowed or problem.right == 0) and not square:
        if not problem.bottom_right:
            return "it aligns unequal lengths bottom right only"
        if problem.max_q > problem.max_kv:
            return "its masks need as many keys as queries"
    if problem.training and problem.deterministic:
        return "its backward pass is not deterministic"
    if problem.scale <= 0:
        return "it needs a positive scale"
    if problem.batch > _MOST_SEQUENCES:
        return f"a batch of {problem.batch} is above its {_MOST_SEQUENCES}"
    can_use = torch.backends.cuda.can_use_flash_attention
    return problem.why_not_extras("dropout") or common.why_not_by_pytorch(can_use, problem)


class _Packing(NamedTuple):
    """Presents ragged rows as packed sequences. Each gap is a sequence whose results are dropped.

    The kernel thus gets cu_seqlens that are sure to be sorted and in bounds, without a sync.
    """

    offsets: Tensor
    outside: Tensor  # [tokens]

    @staticmethod
    def of(rows: Rows, x: Tensor) -> _Packing:
        starts = rows.starts if x.dim() == 3 else rows.sequence[:, 0] * x.shape[1]
        offsets = torch.stack([starts, starts + rows.lengths], 1).view(-1).int()
        return _Packing(offsets, ~rows.is_real.view(-1))

    @staticmethod
    def without_gaps(cu_seqlens: Tensor, x: Tensor) -> _Packing:
        """Like `of` for sequences without gaps, in a third of the launches."""
        offsets = cu_seqlens.clamp(0, x.shape[0]).cummax(0).values
        index = torch.arange(x.shape[0], dtype=torch.int32, device=x.device)
        return _Packing(offsets, (index < offsets[0]) | (index >= offsets[-1]))

    def unpack(self, x: Tensor, like: Tensor) -> Tensor:
        return x.masked_fill_(self.outside[:, None, None], 0).view(like.shape)


def _packings(problem: Problem, inputs: Inputs) -> tuple[_Packing, _Packing]:
    of_q, of_kv = inputs.cu_seqlens_q, inputs.cu_seqlens_kv
    if of_q is not None and of_kv is not None and not problem.padded:
        q = _Packing.without_gaps(of_q, inputs.q)
        same = of_q is of_kv and len(inputs.q) == len(inputs.k)
        return q, q if same else _Packing.without_gaps(of_kv, inputs.k)
    q_rows, kv_rows = rows_of(problem, inputs)
    q = _Packing.of(q_rows, inputs.q)
    return q, q if kv_rows is q_rows else _Packing.of(kv_rows, inputs.k)


def _settings(problem: Problem) -> dict[str, Any]:
    causal = problem.left == UNBOUNDED and problem.right == 0
    settings = {
        # With 1, the kernel would take every packed sequence to have exactly one query.
        "max_q": max(problem.max_q, 2) if problem.packed or problem.padded else problem.max_q,
        "max_k": problem.max_kv,
        "dropout_p": problem.dropout,
        "is_causal": causal,
        "scale": problem.scale,
    }
    if not causal and (problem.left, problem.right) != (UNBOUNDED, UNBOUNDED):
        settings |= {"window_size_left": problem.left, "window_size_right": problem.right}
    return settings


def forward(problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor]:
    settings = _settings(problem) | {"return_debug_mask": False}
    kernel, tensors = torch_private.flash_attention, (inputs.q, inputs.k, inputs.v)
    if problem.packed or problem.padded:
        q, kv = _packings(problem, inputs)
        packed = [x.flatten(0, -3) for x in tensors]
        out, lse, rng = kernel(*packed, q.offsets, kv.offsets, **settings)[:3]
        out = q.unpack(out, inputs.q)
        lse.masked_fill_(q.outside | (lse == torch.inf), -torch.inf)
        if not problem.packed:
            lse = lse.view(problem.heads, problem.batch, -1).transpose(0, 1).contiguous()
    else:
        out, lse, rng = kernel(*tensors, None, None, **settings)[:3]
    if inputs.rng is not None:
        inputs.rng.copy_(rng.view(torch.int64))
    return out, lse


@common.with_lse_gradient
def backward(problem: Problem, inputs: Inputs, outputs: Outputs) -> Gradients:
    out, lse, dout, _ = outputs
    rng = lse.new_empty(2, dtype=torch.int64) if inputs.rng is None else inputs.rng
    rng = rng.view(torch.uint64)
    settings = _settings(problem) | {"rng_state": rng, "unused": rng[0]}
    kernel, tensors = torch_private.flash_attention_backward, (dout, *inputs[:3], out)
    if not (problem.packed or problem.padded):
        return Gradients(*kernel(*tensors, lse, None, None, **settings))
    q, kv = _packings(problem, inputs)
    if not problem.packed:
        lse = lse.transpose(0, 1).reshape(problem.heads, -1)
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)
    packed = [x.flatten(0, -3) for x in tensors]
    dq, dk, dv = kernel(*packed, lse, q.offsets, kv.offsets, **settings)
    return Gradients(q.unpack(dq, inputs.q), kv.unpack(dk, inputs.k), kv.unpack(dv, inputs.v))
