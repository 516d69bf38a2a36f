"""SequenceDescriptor: where the sequences of a batch lie."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from transformer_engine.common.arguments import check_count
from transformer_engine.jax.array_arguments import check_array
from transformer_engine.jax.backends.interface import Sequences

_Pair = tuple[Array, Array]  # of the queries and of the keys


def _pair(name: str, given: Any) -> _Pair:
    both = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(both) != 2:
        raise TypeError(f"{name} must be an array, or a pair for the queries and the keys")
    of_queries, of_keys = (check_array(name, x) for x in both)
    if not all(jnp.issubdtype(x.dtype, jnp.integer) for x in (of_queries, of_keys)):
        raise TypeError(f"{name} must hold integers, not {of_queries.dtype} and {of_keys.dtype}")
    return of_queries, of_keys


def _check_shape(name: str, x: Array, *shapes: tuple[int, ...]) -> None:
    if x.shape not in shapes:
        raise ValueError(
            f"{name} has the shape {x.shape}; expected {' or '.join(map(str, shapes))}"
        )


def _packed(batch: int, tokens: tuple[int, int], seqlens: _Pair, offsets: _Pair) -> Sequences:
    """With sequences that overlap neither each other nor the row's end."""
    count = max(seqlens[0].size // max(batch, 1), 1)
    all_lengths, all_starts = [], []
    for lengths, starts, end in zip(seqlens, offsets, tokens, strict=True):
        _check_shape("seqlens", lengths, (batch, count))
        _check_shape("seq_offsets", starts, (batch, count), (batch, count + 1))
        starts = starts[:, :count].astype(jnp.int32)
        starts = lax.cummax(jnp.where(starts < 0, end, jnp.minimum(starts, end)), axis=1)
        room = jnp.diff(starts, axis=1, append=end)
        all_lengths.append(jnp.clip(lengths.astype(jnp.int32), 0, room))
        all_starts.append(starts)
    return Sequences(*all_lengths, *all_starts)


def _runs(ids: Array, most: int) -> tuple[Array, Array, Array]:
    """The lengths and starts of the first runs of equal ids but 0, and the tokens of later ones."""
    begins = (ids != 0) & (jnp.diff(ids, axis=1, prepend=0) != 0)
    run = jnp.where(ids != 0, jnp.cumsum(begins, axis=1), 0)
    member = run[:, None] == jnp.arange(1, most + 1)[None, :, None]
    return member.sum(-1), jnp.where(member.any(-1), member.argmax(-1), -1), run > most


class SequenceDescriptor(struct.PyTreeNode):
    """Tokens attend within their own sequence, and those outside every sequence give 0.

    Each argument is an array, or a pair for the queries and the keys. Values are clamped.
    """

    seqlens: _Pair | None = None
    seq_offsets: _Pair | None = None
    segment_ids: _Pair | None = None

    @classmethod
    def from_seqlens(cls, seqlens: Any) -> SequenceDescriptor:
        """[batch]: one sequence at the start of each row."""
        return cls(_pair("seqlens", seqlens))

    @classmethod
    def from_seqlens_and_offsets(cls, seqlens: Any, seq_offsets: Any) -> SequenceDescriptor:
        """[batch, n] each: several in each row, in order. Unused entries come last, and are -1."""
        return cls(_pair("seqlens", seqlens), _pair("seq_offsets", seq_offsets))

    @classmethod
    def from_segment_ids_and_pos(
        cls, segment_ids: Any, segment_pos: Any = None
    ) -> SequenceDescriptor:
        """[batch, tokens]: each run of one id is a sequence, and 0 is padding.

        Tokens are in order within a run, so `segment_pos` is not read.
        """
        return cls(segment_ids=_pair("segment_ids", segment_ids))

    def locate(self, batch: int, tokens: tuple[int, int], most: int) -> tuple[Sequences, Any]:
        """The sequences, and with segment ids the queries that lie beyond `most` in their row."""
        if self.segment_ids is not None:
            check_count("max_segments_per_seq", most, 1)
            for ids, count in zip(self.segment_ids, tokens, strict=True):
                _check_shape("segment_ids", ids, (batch, count))
            q, kv = (_runs(ids, most) for ids in self.segment_ids)
            return _packed(batch, tokens, (q[0], kv[0]), (q[1], kv[1])), q[2]
        if self.seqlens is None:
            return Sequences(), None
        if self.seq_offsets is not None:
            return _packed(batch, tokens, self.seqlens, self.seq_offsets), None
        lengths = []
        for given, count in zip(self.seqlens, tokens, strict=True):
            _check_shape("seqlens", given, (batch,), (batch, 1))
            lengths.append(jnp.clip(given.astype(jnp.int32), 0, count).reshape(batch, 1))
        return Sequences(*lengths), None
