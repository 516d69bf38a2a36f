"""out = softmax(scale * q k^T) v and its log-sum-exp.

A program keeps M queries of one head and walks the keys in their band, N at a time, with a running
maximum and sum in base 2.
"""

import triton
import triton.language as tl

from transformer_engine.pytorch.attention.backends.triton.addressing import (
    LOG2_E,
    LOWEST,
    diagonals,
    hide,
    load_tile,
    own_tile,
    reach,
    rows_of,
    sequence,
    store_tile,
)
from transformer_engine.pytorch.attention.backends.triton.arguments import (
    Axis,
    Band,
    Lists,
    Strided,
    Work,
)
from transformer_engine.pytorch.attention.backends.triton.sparsity import (
    hide_by_pattern,
    list_of,
    locate,
    steps,
)


@triton.jit
def attention_forward(
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    lse: Strided,
    queries: Axis,
    keys: Axis,
    lists: Lists,
    band: Band,
    work: Work,
    group: tl.int32,
    scale: tl.float32,
    D: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    SPARSE: tl.constexpr,
) -> None:
    batch, head, turn = own_tile(work)
    first = (work.tiles - 1 - turn) * M  # under a causal mask the last tile is the longest
    q_start, q_length, q_room = sequence(queries, batch)
    if first >= q_room:
        return
    k_start, k_length, _ = sequence(keys, batch)
    low, high = diagonals(band, q_length, k_length)
    begin, end = reach(first, q_length, low, high, k_length, M, N)
    own_list = list_of(lists, batch, head, first, SPARSE)
    begin, end = steps(own_list, begin, end, SPARSE)
    rows = first + tl.arange(0, M)
    out_rows = rows_of(out, batch, head, q_start)
    lse_row = rows_of(lse, batch, head, q_start)[0]
    acc = tl.zeros([M, D], tl.float32)
    if begin >= end:
        store_tile(out_rows, first, q_length, q_room, acc)
        tl.store(lse_row + rows, -float("inf"), mask=rows < q_room)
        return

    k_rows = rows_of(k, batch, head // group, k_start)
    v_rows = rows_of(v, batch, head // group, k_start)
    scale2 = scale * LOG2_E
    q_tile = load_tile(rows_of(q, batch, head, q_start), first, q_length, M, D)
    peak = tl.full([M], LOWEST, tl.float32)
    total = tl.zeros([M], tl.float32)
    for step in range(begin, end, N):
        start, pattern = locate(own_list, step, SPARSE)
        k_tile = load_tile(k_rows, start, k_length, N, D)
        scores = hide(tl.dot(q_tile, tl.trans(k_tile)), first, start, low, high, k_length)
        scores = hide_by_pattern(scores, lists, pattern, first, start, 1, SPARSE)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale2)
        p = tl.exp2(scores * scale2 - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * fade + tl.sum(p, 1)
        v_tile = load_tile(v_rows, start, k_length, N, D)
        acc = tl.dot(p.to(v_tile.dtype), v_tile, acc * fade[:, None])

    blind = total == 0
    total = tl.where(blind, 1.0, total)
    store_tile(out_rows, first, q_length, q_room, acc * (1 / total)[:, None])
    log_sum = (peak + tl.log2(total)) * (1 / LOG2_E)
    log_sum = tl.where(blind | (rows >= q_length), -float("inf"), log_sum)
    tl.store(lse_row + rows, log_sum, mask=rows < q_room)
