"""What the formats of quantized attention share. Tensors are FP32 [..., heads, rows, width]."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.backends.reference.attention import Scores
from transformer_engine.pytorch.attention.backends.visibility import Block

Index = tuple[int, slice, slice]
_SAMPLE_ROWS = 256
_OUTLIER_DEVIATIONS = 16  # a value that is so many mean deviations from the mean is an outlier
_LONGEST_GROUP = 128


def sequences(scores: Scores) -> Iterator[tuple[Index, Index]]:
    """Yields the indices into [b, h, s, ...] of each non-empty sequence's queries and keys."""
    problem, seen = scores.problem, scores.seen
    spans = [(0, problem.max_q, 0, problem.max_kv)] * problem.batch
    if problem.packed or problem.padded:
        if problem.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"the reference of {problem.quantization} attention reads the sequences' lengths, "
                "which cannot be captured in a CUDA graph"
            )
        spans = torch.stack([*seen.q[:2], *seen.kv[:2]], 1).tolist()
    for index, (q_start, queries, kv_start, keys) in enumerate(spans):
        plane, heads = 0 if problem.packed else index, slice(None)
        if queries and keys:
            yield (
                (plane, heads, slice(q_start, q_start + queries)),
                (plane, heads, slice(kv_start, kv_start + keys)),
            )


def key_offsets(scores: Scores, block: Block) -> Tensor:
    """Returns the position of each of the block's keys in its sequence, [1 or b, 1, 1, keys]."""
    return scores.seen.kv.offset[:, None, None, block.keys]


class KeyGroups:
    """Groups of the scores' columns. `behind` is each key's distance from its group's first."""

    def __init__(self, scores: Tensor, behind: Tensor) -> None:
        keys = scores.shape[-1]
        first = torch.arange(keys, device=scores.device) - behind
        self._index = (first + _LONGEST_GROUP).expand_as(scores)
        # Each group's maximum stands at its first key, and -inf at the others.
        self.maxima = scores.new_full((*scores.shape[:-1], keys + _LONGEST_GROUP), -torch.inf)
        self.maxima.scatter_reduce_(-1, self._index, scores, "amax")

    def spread(self, per_group: Tensor) -> Tensor:
        """Broadcasts a tensor that is laid out like `maxima` to each score."""
        return per_group.gather(-1, self._index)


def _sum_of_rows(rows: Tensor) -> Tensor:
    """Sums a sample's rows pairwise, which rounds the same way on every device."""
    sums = torch.nn.functional.pad(rows, (0, 0, 0, _SAMPLE_ROWS - rows.shape[-2]))
    while sums.shape[-2] > 1:
        sums = torch.add(*sums.chunk(2, -2))
    return sums


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance, from at most 256 evenly spaced rows without their outliers.

    One massive token would otherwise move the mean, and so coarsen the rounding of all the others.
    """
    rows = x[..., :: -(-x.shape[-2] // _SAMPLE_ROWS), :]
    share = 1 / rows.shape[-2]
    deviations = (rows - _sum_of_rows(rows) * share).abs()
    outlying = deviations > _sum_of_rows(deviations) * share * _OUTLIER_DEVIATIONS
    kept_share = (~outlying).sum(-2, keepdim=True).to(x.dtype).reciprocal()
    mean = _sum_of_rows(rows.masked_fill(outlying, 0)) * kept_share
    return mean, _sum_of_rows((rows - mean).square().masked_fill(outlying, 0)) * kept_share


def repeat_kv(per_kv_head: Tensor, q: Tensor) -> Tensor:
    return per_kv_head.repeat_interleave(q.shape[-3] // per_kv_head.shape[-3], -3)


def pad_head_dim(x: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(x.float(), (0, width - x.shape[-1]))


def padded_width(*head_sizes: int) -> int:
    return max(64, 1 << (max(head_sizes) - 1).bit_length())


def rotate(x: Tensor) -> Tensor:
    """Multiplies x by Sylvester's Hadamard matrix over sqrt(width), which is its own inverse."""
    width = x.shape[-1]
    for stage in range(width.bit_length() - 1):
        low, high = torch.unflatten(x, -1, (-1, 2, 1 << stage)).unbind(-2)
        x = torch.stack((low + high, low - high), -2).flatten(-3)
    return x * float(width**-0.5)
