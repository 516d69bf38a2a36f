"""Transformer Engine's mask types, and the shapes that attention takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from transformer_engine.common.arguments import check_choice

MOST_ROWS = 2**31 - 1  # lengths are int32


class MaskType(NamedTuple):
    padding: bool = False
    causal: bool = False
    bottom_right: bool = False
    arbitrary: bool = False


_MASK_TYPES = {
    "no_mask": MaskType(),
    "padding": MaskType(padding=True),
    "causal": MaskType(causal=True),
    "padding_causal": MaskType(padding=True, causal=True),
    "causal_bottom_right": MaskType(causal=True, bottom_right=True),
    "padding_causal_bottom_right": MaskType(padding=True, causal=True, bottom_right=True),
    "arbitrary": MaskType(arbitrary=True),
}
_OLD_NAMES = ("padding,causal", "causal,padding", "causal_padding")


def mask_type_of(name: str, value: str) -> MaskType:
    value = "padding_causal" if value in _OLD_NAMES else value
    check_choice(name, value, tuple(_MASK_TYPES))
    return _MASK_TYPES[value]


def check_qkv_shapes(
    qs: Sequence[int], ks: Sequence[int], vs: Sequence[int], packed: bool, paged: bool = False
) -> None:
    rank = 3 if packed else 4
    if paged and not (len(ks) == len(vs) == 4 and ks[0] == vs[0] and ks[0] and ks[1]):
        fault = "paged keys and values must be [pages, page size, heads, width], and not empty"
    elif len(qs) != rank or not (paged or len(ks) == len(vs) == rank):
        fault = (
            "with cu_seqlens each must be [tokens, heads, width]"
            if packed
            else "each must be [batch, length, heads, width], or come with cu_seqlens"
        )
    elif ks[-2] != vs[-2] or ks[-3] != vs[-3] or not (packed or paged or qs[0] == ks[0] == vs[0]):
        fault = "they must have one batch size, and key and value the same length and heads"
    elif qs[-1] != ks[-1] or qs[-1] == 0 or vs[-1] == 0:
        fault = "query and key must have the same head size, and none may be 0"
    elif qs[-2] == 0 or ks[-2] == 0 or qs[-2] % ks[-2]:
        fault = "the query's heads must be a positive multiple of the key's"
    elif qs[-3] > MOST_ROWS or ks[-3] > MOST_ROWS:
        fault = f"lengths above {MOST_ROWS} are not supported"
    else:
        return
    raise ValueError(f"query, key and value are {list(qs)}, {list(ks)} and {list(vs)}; {fault}")
