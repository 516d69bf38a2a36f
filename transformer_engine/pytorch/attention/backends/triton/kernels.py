"""The Triton kernels: one for the forward pass, and two for the gradients.

The forward pass is an online softmax in base 2. Both gradient kernels recompute
p = exp(scale * q k^T - lse). With dp = dout v^T, delta = rowsum(dout * out) - dlse and
ds = p * (dp - delta):

    dq = scale * ds k        dk = scale * ds^T q        dv = p^T dout

That takes seven MMAs per tile where one kernel needs five, but needs no atomics, so the gradients
are deterministic.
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
    """A program keeps M queries of one head, and loops over the keys N at a time."""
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
    row_max = tl.full([M], LOWEST, tl.float32)
    total = tl.zeros([M], tl.float32)
    for step in range(begin, end, N):
        start, pattern = locate(own_list, step, SPARSE)
        k_tile = load_tile(k_rows, start, k_length, N, D)
        scores = hide(tl.dot(q_tile, tl.trans(k_tile)), first, start, low, high, k_length)
        scores = hide_by_pattern(scores, lists, pattern, first, start, 1, SPARSE)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale2)
        p = tl.exp2(scores * scale2 - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        total = total * rescale + tl.sum(p, 1)
        v_tile = load_tile(v_rows, start, k_length, N, D)
        acc = tl.dot(p.to(v_tile.dtype), v_tile, acc * rescale[:, None])

    no_keys = total == 0
    total = tl.where(no_keys, 1.0, total)
    store_tile(out_rows, first, q_length, q_room, acc * (1 / total)[:, None])
    log_sum = (row_max + tl.log2(total)) * (1 / LOG2_E)
    log_sum = tl.where(no_keys | (rows >= q_length), -float("inf"), log_sum)
    tl.store(lse_row + rows, log_sum, mask=rows < q_room)


@triton.jit
def _pairs(M: tl.constexpr) -> tl.tensor:
    """Where a tile's (lse in base 2, delta) lie in `stats`, which has room for whole tiles."""
    return 2 * tl.arange(0, M)[:, None] + tl.arange(0, 2)[None, :]


@triton.jit
def attention_dq(
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    dout: Strided,
    lse: Strided,
    dlse: Strided,
    has_dlse: tl.int32,
    stats: Strided,
    dq: Strided,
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
    """A program keeps M queries and loops over the keys. It also writes their `stats`."""
    batch, head, turn = own_tile(work)
    first = (work.tiles - 1 - turn) * M
    q_start, q_length, q_room = sequence(queries, batch)
    if first >= q_room:
        return
    k_start, k_length, _ = sequence(keys, batch)
    low, high = diagonals(band, q_length, k_length)
    begin, end = reach(first, q_length, low, high, k_length, M, N)
    own_list = list_of(lists, batch, head, first, SPARSE)
    begin, end = steps(own_list, begin, end, SPARSE)
    dq_rows = rows_of(dq, batch, head, q_start)
    acc = tl.zeros([M, D], tl.float32)
    if begin >= end:
        store_tile(dq_rows, first, q_length, q_room, acc)
        return

    k_rows = rows_of(k, batch, head // group, k_start)
    v_rows = rows_of(v, batch, head // group, k_start)
    scale2 = scale * LOG2_E
    q_tile = load_tile(rows_of(q, batch, head, q_start), first, q_length, M, D)
    dout_tile = load_tile(rows_of(dout, batch, head, q_start), first, q_length, M, D)
    out_tile = load_tile(rows_of(out, batch, head, q_start), first, q_length, M, D)
    delta = tl.sum(dout_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    rows = tl.minimum(first + tl.arange(0, M), q_length - 1)
    if has_dlse:
        delta -= tl.load(rows_of(dlse, batch, head, q_start)[0] + rows)
    log_sum = tl.load(rows_of(lse, batch, head, q_start)[0] + rows)
    log_sum = tl.maximum(log_sum * LOG2_E, LOWEST)
    head_stats = rows_of(stats, batch, head, q_start)[0]
    tl.store(head_stats + 2 * first + _pairs(M), tl.join(log_sum, delta))

    for step in range(begin, end, N):
        start, pattern = locate(own_list, step, SPARSE)
        k_tile = load_tile(k_rows, start, k_length, N, D)
        v_tile = load_tile(v_rows, start, k_length, N, D)
        scores = hide(tl.dot(q_tile, tl.trans(k_tile)), first, start, low, high, k_length)
        scores = hide_by_pattern(scores, lists, pattern, first, start, 1, SPARSE)
        p = tl.exp2(scores * scale2 - log_sum[:, None])
        ds = p * (tl.dot(dout_tile, tl.trans(v_tile)) - delta[:, None])
        acc = tl.dot(ds.to(k_tile.dtype), k_tile, acc)
    store_tile(dq_rows, first, q_length, q_room, acc * scale)


@triton.jit
def attention_dkv(
    q: Strided,
    k: Strided,
    v: Strided,
    dout: Strided,
    stats: Strided,
    dk: Strided,
    dv: Strided,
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
    """A program keeps N keys and loops over the queries of every head in their group.

    Scores are [N, M] here, so that p and ds are left operands as they come.
    """
    batch, kv_head, turn = own_tile(work)
    first = turn * N  # under a causal mask the first tile is the longest
    k_start, k_length, k_room = sequence(keys, batch)
    if first >= k_room:
        return
    q_start, q_length, _ = sequence(queries, batch)
    low, high = diagonals(band, q_length, k_length)
    begin, end = reach(first, k_length, -high, -low, q_length, N, M)
    dk_rows = rows_of(dk, batch, kv_head, k_start)
    dv_rows = rows_of(dv, batch, kv_head, k_start)
    dk_acc = tl.zeros([N, D], tl.float32)
    dv_acc = tl.zeros([N, D], tl.float32)
    if begin >= end:
        store_tile(dk_rows, first, k_length, k_room, dk_acc)
        store_tile(dv_rows, first, k_length, k_room, dv_acc)
        return

    scale2 = scale * LOG2_E
    k_tile = load_tile(rows_of(k, batch, kv_head, k_start), first, k_length, N, D)
    v_tile = load_tile(rows_of(v, batch, kv_head, k_start), first, k_length, N, D)
    tl.assume(group > 0)
    for member in range(group):
        head = kv_head * group + member
        q_rows = rows_of(q, batch, head, q_start)
        dout_rows = rows_of(dout, batch, head, q_start)
        head_stats = rows_of(stats, batch, head, q_start)[0]
        own_list = list_of(lists, batch, head, first, SPARSE)
        first_step, end_step = steps(own_list, begin, end, SPARSE)
        for step in range(first_step, end_step, M):
            start, pattern = locate(own_list, step, SPARSE)
            q_tile = load_tile(q_rows, start, q_length, M, D)
            dout_tile = load_tile(dout_rows, start, q_length, M, D)
            log_sum, delta = tl.split(tl.load(head_stats + 2 * start + _pairs(M)))
            scores = hide(tl.dot(k_tile, tl.trans(q_tile)), first, start, -high, -low, q_length)
            scores = hide_by_pattern(scores, lists, pattern, start, first, 0, SPARSE)
            p = tl.exp2(scores * scale2 - log_sum[None, :])
            ds = p * (tl.dot(v_tile, tl.trans(dout_tile)) - delta[None, :])
            dv_acc = tl.dot(p.to(dout_tile.dtype), dout_tile, dv_acc)
            dk_acc = tl.dot(ds.to(q_tile.dtype), q_tile, dk_acc)
    store_tile(dk_rows, first, k_length, k_room, dk_acc * scale)
    store_tile(dv_rows, first, k_length, k_room, dv_acc)
