"""The kernels' arguments. The host puts in tensors and integers; kernels see pointers and scalars.

Lengths, masks and layouts are all run-time values, so one binary serves a dtype and head size,
and another the same with block lists.
"""

from typing import Any, NamedTuple


class Strided(NamedTuple):
    """A [batch, row, head] array of vectors or numbers. Packed sequences have batch stride 0."""

    data: Any
    batch_stride: Any
    row_stride: Any
    head_stride: Any


class Axis(NamedTuple):
    """Where the sequences lie along the rows of the queries, or of the keys."""

    rows: Any
    longest: Any
    starts: Any  # int32 [batch + 1], read if `has_starts`
    lengths: Any  # int32 [batch], read if `has_lengths`
    has_starts: Any
    has_lengths: Any


class Band(NamedTuple):
    """A query sees `left` keys before its diagonal and `right` keys after it."""

    left: Any
    right: Any
    bottom_right: Any


class Work(NamedTuple):
    """One program for each of `tiles` tiles of batch * heads sequences."""

    batch: Any
    heads: Any
    tiles: Any
    together: Any  # how many heads take turns; their keys and values share the cache


class Lists(NamedTuple):
    """Block lists, which only the kernels built with SPARSE read.

    A list is three rows of `pitch` integers: for each block of columns how many listed ones come
    before it, then the listed blocks in rising order, then their patterns.
    """

    data: Any
    patterns: Any
    batch_stride: Any  # in lists
    head_stride: Any
    pitch: Any
