"""Philox4x32-10 (Salmon et al., 2011), and the bytes that stochastic rounding takes from it."""

from __future__ import annotations

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def philox(key: Tensor, counter: list[Tensor]) -> list[Tensor]:
    """Four 32-bit words from a 64-bit key and four 32-bit counters, all held in int64."""
    key0, key1 = key & _LOW, (key >> 32) & _LOW
    for _ in range(10):
        first, second = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
        counter = [
            ((second >> 32) ^ counter[1] ^ key0) & _LOW,
            second & _LOW,
            ((first >> 32) ^ counter[3] ^ key1) & _LOW,
            first & _LOW,
        ]
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return counter


def rounding_bytes(seed: Tensor, lines: int, length: int, columnwise: bool) -> Tensor:
    """[lines, length] bytes: one draw per 16 elements, counted by (strip, line, copy, 0)."""
    line, strip = torch.meshgrid(
        torch.arange(lines, device=seed.device),
        torch.arange(length // 16, device=seed.device),
        indexing="ij",
    )
    zero = torch.zeros_like(line)
    words = torch.stack(philox(seed.reshape(()), [strip, line, zero + columnwise, zero]), dim=-1)
    shifts = torch.arange(0, 32, 8, device=seed.device)
    return ((words[..., None] >> shifts) & 0xFF).reshape(lines, length)
