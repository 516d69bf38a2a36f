"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_choice, check_count
from transformer_engine.pytorch.attention.backends.indices import are_malformed
from transformer_engine.pytorch.attention.checks import (
    check_finite,
    check_indices,
    check_size,
    check_tensor,
)
from transformer_engine.pytorch.attention.context_parallel import cannot_be_shared, places
from transformer_engine.pytorch.attention.options import FORMATS, check_range
from transformer_engine.pytorch.attention.rotary import rotate, tables_of
from transformer_engine.pytorch.module.base import resolve_device
from transformer_engine.pytorch.runtime.operators import is_traced


class RotaryPositionEmbedding(torch.nn.Module):
    """The angles by which each position turns each pair of a head's features.

    Args:
        dim, rotary_percent: the first dim * rotary_percent features are turned.
        seq_len_interpolation_factor, pretrained_max_position_embeddings: given both, positions are
            divided by the factor, or by more if they would still leave the pretrained range.
        interleaved: pairs are neighbours, and not i and i + dim / 2.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        if not 0 < check_finite("rotary_percent", rotary_percent) <= 1:
            raise ValueError(f"rotary_percent is {rotary_percent}; expected a fraction in (0, 1]")
        dim = int(check_count("dim", dim, 2) * rotary_percent)
        if dim % 2 or dim == 0:
            raise ValueError(f"dim * rotary_percent is {dim}; features are turned in pairs")
        self.rotary_base = check_finite("rotary_base", rotary_base, 1)
        if seq_len_interpolation_factor is not None:
            check_finite("seq_len_interpolation_factor", seq_len_interpolation_factor, 1)
        if pretrained_max_position_embeddings is not None:
            check_count("pretrained_max_position_embeddings", pretrained_max_position_embeddings, 1)
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.interleaved = interleaved
        empty = torch.empty(dim // 2, dtype=torch.float32, device=resolve_device(None))
        self.register_buffer("inv_freq", empty)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Computes the frequencies, which `to_empty` loses."""
        pairs, device = self.inv_freq.shape[0], self.inv_freq.device
        exponents = torch.arange(pairs, dtype=torch.float32, device=device) / pairs
        self.inv_freq.copy_(1 / self.rotary_base**exponents)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # In BF16 the angles of late positions would be off by whole turns.
        exact = self.inv_freq
        super()._apply(fn, recurse)
        if self.inv_freq.dtype != exact.dtype:
            self.inv_freq = exact.to(self.inv_freq.device)
        return self

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """FP32 angles [max_seq_len, 1, 1, dim] for the positions from `offset` on."""
        count, offset = check_size("max_seq_len", max_seq_len), check_size("offset", offset)
        positions = torch.arange(offset, offset + count, device=self.inv_freq.device).float()
        factor, trained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and trained is not None:
            positions = positions / max(factor, count / trained)
        angles = positions[:, None] * self.inv_freq
        return widen(angles, self.interleaved)[:, None, None]


def widen(per_pair: Tensor, interleaved: bool) -> Tensor:
    """One value for each pair, as one for each feature."""
    return per_pair.repeat_interleave(2, -1) if interleaved else torch.cat([per_pair] * 2, -1)


def positions_of(
    t: Tensor, tensor_format: str, starts: Tensor | None, cu_seqlens: Tensor | None
) -> Tensor:
    """The position of each of t's tokens, in the shape of its leading axes.

    Malformed cu_seqlens that could not be read give -1, for which `angles_at` has NaN.
    """
    if tensor_format == "thd":
        edges = check_indices("cu_seqlens", cu_seqlens, None, t.device)
        check_range("the steps of cu_seqlens", edges.diff(), t.shape[0] + 1)
        check_range("cu_seqlens", edges, t.shape[0] + 1)
        if edges.is_cpu and not is_traced(edges) and edges[0] != 0:
            raise ValueError(f"cu_seqlens starts at {int(edges[0])}; it must start at 0")
        edges, batch = edges.to(t.device).long(), edges.shape[0] - 1
        malformed = are_malformed(edges, t.shape[0])
        index = torch.arange(t.shape[0], device=t.device)
        sequence = torch.bucketize(index, edges[1:-1], right=True)
        positions = index - edges[sequence]
        if starts is not None:
            starts = check_indices("start_positions", starts, batch, t.device)
            positions = positions + starts.to(t.device)[sequence]
        return positions.where(index < edges[-1], 0).masked_fill(malformed, -1)
    batch, length = t.shape[:2] if tensor_format == "bshd" else (t.shape[1], t.shape[0])
    starts = check_indices("start_positions", starts, batch, t.device).to(t.device)
    positions = starts[:, None] + torch.arange(length, device=t.device)
    return positions if tensor_format == "bshd" else positions.T


def _positions_on_rank(
    t: Tensor, tensor_format: str, starts: Tensor | None, edges: Tensor | None, size: int, rank: int
) -> Tensor:
    """`positions_of` for one rank's chunks of each sequence."""
    if tensor_format == "thd":
        edges = check_indices("cu_seqlens", edges, None, t.device)
        batch, malformed = edges.shape[0] - 1, cannot_be_shared(edges.to(t.device), len(t), size)
        sequence, positions = places(t, 0, edges, size, rank)
        if starts is not None:
            starts = check_indices("start_positions", starts, batch, t.device).to(t.device)
            positions = positions + torch.nn.functional.pad(starts, (0, 1))[sequence]
        return positions.where(sequence < batch, 0).masked_fill(malformed, -1)
    positions = places(t, tensor_format.index("s"), None, size, rank)[1][None]
    if starts is not None:
        batch = t.shape[tensor_format.index("b")]
        starts = check_indices("start_positions", starts, batch, t.device).to(t.device)
        positions = positions + starts[:, None]
    return positions if tensor_format == "bshd" else positions.T


def check_angles(name: str, freqs: Tensor, t: Tensor) -> None:
    shape = check_tensor(name, freqs).shape
    if len(shape) != 4 or shape[1] != 1 or shape[2] != 1 or shape[3] % 2 or shape[3] > t.shape[-1]:
        raise ValueError(
            f"{name} is {list(shape)}; expected [positions, 1, 1, width], with an even width of at "
            f"most the head size, {t.shape[-1]}"
        )
    if freqs.device != t.device:
        raise ValueError(f"{name} is on {freqs.device} but the tensor to turn on {t.device}")


def angles_at(freqs: Tensor, positions: Tensor) -> Tensor:
    """Positions that `freqs` lacks give NaN, since a GPU cannot raise without a wait."""
    known = positions.clamp(0, freqs.shape[0] - 1)
    return freqs[:, 0][known].where((known == positions)[..., None, None], torch.nan)


def angles_for(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str,
    starts: Tensor | None,
    cu_seqlens: Tensor | None,
    cp_size: int,
    cp_rank: int,
) -> Tensor:
    """The angles of t's tokens, which broadcast against its heads."""
    check_angles("freqs", freqs, t)
    if tensor_format == "thd" or starts is not None or cp_size > 1:
        layout = t, tensor_format, starts, cu_seqlens
        on_one = cp_size == 1
        positions = (
            positions_of(*layout) if on_one else _positions_on_rank(*layout, cp_size, cp_rank)
        )
        check_range("the positions to look up in freqs", positions, freqs.shape[0])
        return angles_at(freqs, positions)
    length = t.shape[tensor_format.index("s")]
    if length > freqs.shape[0]:
        raise ValueError(f"freqs has {freqs.shape[0]} positions, but the sequence has {length}")
    return freqs[:length] if tensor_format == "sbhd" else freqs[:length].transpose(0, 1)


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Turns `t` by the angles of RotaryPositionEmbedding. It is one kernel, whatever `fused` says.

    Sequence i starts at position `start_positions[i]`, or 0. "thd" needs `cu_seqlens`. With
    `cp_size`, t holds chunks `cp_rank` and 2 * cp_size - 1 - cp_rank of each sequence, while
    `freqs` and `cu_seqlens` are those of the whole.
    """
    if (cp_size, cp_rank) != (1, 0):
        cp_size, cp_rank = check_count("cp_size", cp_size, 1), check_count("cp_rank", cp_rank)
        if cp_rank >= cp_size:
            raise ValueError(f"cp_rank is {cp_rank}; expected less than cp_size={cp_size}")
    check_choice("tensor_format", tensor_format, FORMATS)
    if check_tensor("t", t).dim() != len(tensor_format) or not t.is_floating_point():
        raise ValueError(f"t is {t.dtype} {list(t.shape)}; expected floats as {tensor_format}")
    angles = angles_for(t, freqs, tensor_format, start_positions, cu_seqlens, cp_size, cp_rank)
    return rotate(t, tables_of(angles, t.dtype), interleaved)
