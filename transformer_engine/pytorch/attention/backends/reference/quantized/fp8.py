"""The rounding of FP8 attention: E4M3 with block scales, after a Hadamard rotation of Q and K."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from transformer_engine.common.spec import LARGEST
from transformer_engine.pytorch.attention.backends.reference.attention import Scores
from transformer_engine.pytorch.attention.backends.reference.quantized import common
from transformer_engine.pytorch.attention.backends.visibility import Block
from transformer_engine.pytorch.attention.interface import Inputs, Problem
from transformer_engine.pytorch.quant.reference import elements

_BLOCK = 128  # keys that share a scale, and a running maximum
_TOP_CODE, _CODES_PER_OCTAVE = 126, 8


def _round(x: Tensor, scale: Tensor | float) -> Tensor:
    return elements.decode(elements.encode((x * (1 / scale)).float(), "e4m3"), "e4m3") * scale


def _scales(x: Tensor, rows: int) -> Tensor:
    """Returns for each row of x [heads, rows, d] the amax / 448 of its block of `rows`."""
    amax = torch.nn.functional.pad(x.abs().amax(-1), (0, -x.shape[1] % rows))
    amax = amax.view(len(x), -1, rows).amax(-1).repeat_interleave(rows, 1)[:, : x.shape[1], None]
    return (amax * (1 / LARGEST["e4m3"])).clamp(min=torch.finfo(torch.float32).tiny)


def _round_values(v: Tensor) -> Tensor:
    scales = _scales(v, _BLOCK)
    powers = elements.decode(elements.encode_e8m0_up(scales), "e8m0")
    return _round(v, powers.where(scales.isfinite(), torch.nan))


def _probabilities(below_maximum: Tensor) -> Tensor:
    """Replaces exp: an E4M3 code is nearly a logarithm, so the scaled score is used as a code."""
    codes = (below_maximum * (_CODES_PER_OCTAVE / math.log(2)) + _TOP_CODE).round_().clamp_(min=0)
    p = elements.decode(codes.nan_to_num_(_TOP_CODE + 1).to(torch.uint8), "e4m3")
    return p.to(below_maximum.dtype).div_(LARGEST["e4m3"])


class Fp8Scores(Scores):
    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        super().__init__(problem, inputs)
        width = common.padded_width(problem.head_dim, problem.head_dim_v)
        q, k = common.pad_head_dim(self.q, width), common.pad_head_dim(self.k, width)
        v = self.v.float()
        self.q, self.k, self.v = (torch.zeros_like(x, dtype=self.dtype) for x in (q, k, v))
        self.query_terms = self.q.new_zeros(*q.shape[:3], 1)  # what K's mean adds to a row
        for queries, keys in common.sequences(self):
            mean, _ = common.moments(k[keys])
            self.query_terms[queries] = (q[queries] * common.repeat_kv(mean, q)).sum(-1, True)
            rotated_q, rotated_k = common.rotate(q[queries]), common.rotate(k[keys] - mean)
            self.q[queries] = _round(rotated_q, _scales(rotated_q, 1))
            self.k[keys] = _round(rotated_k, _scales(rotated_k, _BLOCK))
            self.v[keys] = _round_values(v[keys])

    def qk(self, block: Block) -> Tensor:
        return super().qk(block).add_(self.query_terms[block.query_rows])

    def softmax(self, s: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        groups = common.KeyGroups(s, common.key_offsets(self, block) % _BLOCK)
        # The keys are visited from the last.
        running = groups.spread(groups.maxima.flip(-1).cummax(-1).values.flip(-1))
        running.masked_fill_(running == -torch.inf, 0)
        peak = s.amax(-1, keepdim=True).nan_to_num_(torch.nan, torch.inf, 0)
        p = _probabilities(s.sub_(running)).mul_(running.sub_(peak).clamp_(max=0).exp_())
        total = p.sum(-1, keepdim=True)  # at least 1, unless the row sees nothing
        return p.div_(total.clamp(min=1)), (peak + total.log()).squeeze(-1)
