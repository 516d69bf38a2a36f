"""The rounding of NVFP4 attention. The few keys that tend to weigh most stay unrounded."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.backends.reference.attention import Scores
from transformer_engine.pytorch.attention.backends.reference.quantized import common, nvfp4_operands
from transformer_engine.pytorch.attention.backends.visibility import Block
from transformer_engine.pytorch.attention.interface import Inputs, Problem
from transformer_engine.pytorch.quant.reference import elements

# Each run of 16 queries takes these in 16 bits: the sequence's first keys, those at the run's own
# positions, and some before those.
_FIRST_KEYS, _RUN, _KEYS_BEFORE = 8, 16, 8
_UNIT_SCALE = 224.0  # of a block of probabilities whose largest is 1


def _round(x: Tensor, element: str) -> Tensor:
    return elements.decode(elements.encode(x.float(), element), element)


class Nvfp4Scores(Scores):
    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        super().__init__(problem, inputs)
        self.with_pv = problem.quantization == "nvfp4_qk_pv"
        q, k, v = self.q, self.k, self.v
        width = common.padded_width(problem.head_dim, problem.head_dim_v)
        self.coarse_q, self.coarse_k = (x.new_zeros(*x.shape[:3], width) for x in (q, k))
        self.coarse_v = torch.zeros_like(v)
        self.query_terms = q.new_zeros(q.shape[:3])
        self.key_terms = q.new_zeros(*q.shape[:2], k.shape[2])
        self.shares = k.new_ones(k.shape[:3])  # the factor of a key's tile of V, over the largest
        for queries, keys in common.sequences(self):
            operands = nvfp4_operands.quantize(q[queries], k[keys], v[keys])
            coarse = nvfp4_operands.as_multiplied(operands)
            self.coarse_q[queries], self.coarse_k[keys], self.coarse_v[keys] = coarse
            self.query_terms[queries] = operands.query_terms
            self.key_terms[keys] = operands.key_terms
            shares = operands.v.factors / operands.v.factors.amax(-1, keepdim=True)
            shares = shares.repeat_interleave(nvfp4_operands.TILE, 1)
            self.shares[keys] = shares[:, : k[keys].shape[1]]

    def _exact(self, block: Block) -> Tensor:
        run = block.position - self.seen.q.offset[:, None, block.queries, None] % _RUN
        ahead = torch.arange(block.keys.start, block.keys.stop, device=run.device) - run
        near = (ahead >= -_KEYS_BEFORE) & (ahead < _RUN)
        return near | (common.key_offsets(self, block) < _FIRST_KEYS)

    def qk(self, block: Block) -> Tensor:
        coarse = self.matmul(self.coarse_q[block.query_rows], self.coarse_k[block.key_rows].mT)
        coarse += self.key_terms[block.key_rows][:, :, None]
        coarse += self.query_terms[block.query_rows][..., None]
        return super().qk(block).where(self._exact(block), coarse)

    def softmax(self, s: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        if not self.with_pv:
            return super().softmax(s, block)
        # The kernel leaves the query terms out, and works in base 2.
        shift = self.query_terms[block.query_rows][..., None] * self.problem.scale
        logs = (s - shift).mul_(math.log2(math.e)).masked_fill_(self._exact(block), -torch.inf)
        offsets = common.key_offsets(self, block)
        groups = common.KeyGroups(
            logs, offsets % 32 - (offsets & 4)
        )  # the blocks of the interleaved keys
        tops = groups.spread(groups.maxima)
        shares = common.repeat_kv(self.shares[block.key_rows][:, :, None], s)
        scales = (tops - logs.amax(-1, keepdim=True).ceil()).exp2_() * (shares * _UNIT_SCALE)
        scaled_p = (logs - tops).exp2_() * 6
        unrounded = scaled_p * scales
        change = _round(scaled_p, "e2m1") * _round(scales, "e4m3") / unrounded
        p, lse = super().softmax(s, block)
        return p.mul_(change.where(unrounded > 0, 1)), lse

    def values(self, p: Tensor, block: Block) -> Tensor:
        if not self.with_pv:
            return super().values(p, block)
        exact = self._exact(block)
        coarse = self.matmul(p.masked_fill(exact, 0), self.coarse_v[block.key_rows])
        return super().values(p * exact, block) + coarse
