"""Q, K and V as NVFP4 attention quantizes them. The core's pre-pass gives the same bytes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.spec import NVFP4_RANGE
from transformer_engine.pytorch.attention.backends.reference.quantized import common
from transformer_engine.pytorch.quant.reference import elements

TILE = 64  # tokens that share an FP32 factor
BLOCK = 16  # values that share an E4M3 scale
_FLOAT = torch.finfo(torch.float32)
_ONE_BITS, _MOST_BALANCE_BITS = 127 << 23, 4 << 23


class Nvfp4Tiles(NamedTuple):
    """Tiles of 64 tokens, padded with zeros. A value is code x scale x factor."""

    codes: Tensor  # uint8 [..., heads, tiles, lines, depth / 2]: E2M1, the first in the low bits
    scales: Tensor  # uint8 [..., heads, tiles, lines, depth / 16]: E4M3
    factors: Tensor  # FP32 [..., heads, tiles]

    def dequantize(self) -> Tensor:
        """FP32 [..., heads, tiles, lines, depth]."""
        codes = torch.stack((self.codes & 15, self.codes >> 4), -1).flatten(-2)
        steps = elements.decode(self.scales, "e4m3").repeat_interleave(BLOCK, -1)
        return elements.decode(codes, "e2m1") * steps * self.factors[..., None, None]


class Smoothing(NamedTuple):
    """Q becomes (Q - q_mean) x balance, and K becomes (K - k_mean) / balance."""

    q_mean: Tensor  # FP32 [..., heads, 1, width]
    k_mean: Tensor  # [..., KV heads, 1, width]
    balance: Tensor  # like k_mean


class Nvfp4Operands(NamedTuple):
    """Before the scale, a score is q k + query_terms + key_terms."""

    q: Nvfp4Tiles  # smoothed and rotated; a line is a token
    k: Nvfp4Tiles
    v: Nvfp4Tiles  # transposed: a line is a channel, with its tokens as `interleave` orders them
    smoothing: Smoothing
    query_terms: Tensor  # FP32 [..., heads, queries]: Q k_mean
    key_terms: Tensor  # FP32 [..., heads, keys]: q_mean (K - k_mean)
    head_sizes: tuple[int, int]  # of K and of V; the width above is padded to 64, 128, 256, ...


def interleave(tokens: Tensor) -> Tensor:
    """Swaps places 8i + 2j + e and 8j + 2i + e of each 32, as a warp holds a row of P."""
    return torch.unflatten(tokens, -1, (-1, 4, 4, 2)).transpose(-3, -2).flatten(-4)


def smooth(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Smoothing]:
    (q_mean, q_variance), (k_mean, k_variance) = common.moments(q), common.moments(k)
    first, *others = torch.unflatten(q_variance, -3, (k.shape[-3], -1)).unbind(-3)
    of_group = sum(others, first) * (1 / (1 + len(others)))
    # A float's bits are nearly its logarithm, so this is about the fourth root of the ratio.
    exponent = (k_variance.view(torch.int32) - of_group.view(torch.int32)) >> 2
    bits = exponent.clamp(-_MOST_BALANCE_BITS, _MOST_BALANCE_BITS) + _ONE_BITS
    balance = bits.view(torch.float32)
    return (
        (q - q_mean) * common.repeat_kv(balance, q),
        (k - k_mean) * balance.reciprocal(),
        Smoothing(q_mean, k_mean, balance),
    )


def _tiles(x: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(x, (0, 0, 0, -x.shape[-2] % TILE))
    return torch.unflatten(padded, -2, (-1, TILE))


def _quantize(tiles: Tensor) -> Nvfp4Tiles:
    factors = (tiles.abs().amax((-2, -1)) * (1 / NVFP4_RANGE)).clamp(min=_FLOAT.tiny)
    blocks = torch.unflatten(tiles * factors.reciprocal()[..., None, None], -1, (-1, BLOCK))
    scales = elements.encode(blocks.abs().amax(-1, keepdim=True) * (1 / 6), "e4m3")
    multipliers = elements.decode(scales, "e4m3").reciprocal().clamp(max=_FLOAT.max)
    codes = elements.encode(blocks * multipliers, "e2m1").flatten(-2)
    return Nvfp4Tiles(codes[..., ::2] | codes[..., 1::2] << 4, scales[..., 0], factors)


def quantize(q: Tensor, k: Tensor, v: Tensor) -> Nvfp4Operands:
    """Quantizes whole sequences, [..., heads, rows, width]."""
    head_sizes = k.shape[-1], v.shape[-1]
    q, k, v = (common.pad_head_dim(x, common.padded_width(*head_sizes)) for x in (q, k, v))
    smooth_q, smooth_k, smoothing = smooth(q, k)
    return Nvfp4Operands(
        _quantize(_tiles(common.rotate(smooth_q))),
        _quantize(_tiles(common.rotate(smooth_k))),
        _quantize(interleave(_tiles(v).mT)),
        smoothing,
        (q * common.repeat_kv(smoothing.k_mean, q)).sum(-1),
        (smoothing.q_mean * common.repeat_kv(k - smoothing.k_mean, q)).sum(-1),
        head_sizes,
    )


def as_multiplied(operands: Nvfp4Operands) -> tuple[Tensor, Tensor, Tensor]:
    """Returns Q, K and V as the MMAs see them, [..., heads, rows, width]."""
    queries, keys = operands.query_terms.shape[-1], operands.key_terms.shape[-1]
    q, k = (x.dequantize().flatten(-3, -2) for x in (operands.q, operands.k))
    v = interleave(operands.v.dequantize()).mT.flatten(-3, -2)
    return q[..., :queries, :], k[..., :keys, :], v[..., :keys, : operands.head_sizes[1]]


def dequantize(operands: Nvfp4Operands) -> tuple[Tensor, Tensor, Tensor]:
    (q, k, v), (q_mean, k_mean, balance) = as_multiplied(operands), operands.smoothing
    q = common.rotate(q) / common.repeat_kv(balance, q) + q_mean
    k = common.rotate(k) * balance + k_mean
    return q[..., : operands.head_sizes[0]], k[..., : operands.head_sizes[0]], v
