"""Sends tokens to their experts and back, in plain PyTorch.

A `row_id_map` is int32 [tokens, choices]: the row of each choice, or -1. Malformed maps, split
sizes and orders raise if they are on the CPU. On a GPU, or under torch.compile, they give NaN.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_choice, check_count, either, refuse
from transformer_engine.pytorch.moe.routing import is_malformed_map, merge, spread, spread_choices
from transformer_engine.pytorch.runtime.operators import is_traced
from transformer_engine.pytorch.tensor.arguments import check_floats, check_integers, check_shape

_MAP_TYPES = ("mask", "index")
_MAX_CHOICES = 2**31 - 1


def _readable(*tensors: Tensor) -> bool:
    """Whether values can be checked without waiting for a device."""
    return all(not is_traced(tensor) and tensor.is_cpu for tensor in tensors)


def _row_count(num_out_tokens: int | Tensor | None) -> int:
    if num_out_tokens is None:
        return -1
    if isinstance(num_out_tokens, (int, torch.SymInt)) and num_out_tokens > 1:
        return num_out_tokens  # as it is, so that one compiled graph serves every count
    return check_count("num_out_tokens", num_out_tokens, minimum=-1)


def _slots_of_mask(mask: Tensor) -> Tensor:
    by_expert = mask.bool().t().contiguous()
    ranks = by_expert.flatten().cumsum(0).view_as(by_expert) - 1
    return torch.where(by_expert, ranks, -1).t()


def _slots_of_indices(experts: Tensor) -> Tensor:
    flat = experts.flatten().long()
    order = torch.where(flat < 0, torch.iinfo(torch.int64).max, flat).argsort(stable=True)
    ranks = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    return torch.where(flat < 0, -1, ranks).view_as(experts)


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int | Tensor | None = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    """Copies each token once per expert that it chose. Returns the rows and their `row_id_map`.

    Rows are ordered by expert, then by token.

    Args:
        inp: [tokens, hidden].
        routing_map: a "mask" is [tokens, experts], nonzero where chosen. An "index" map is
            [tokens, topk] expert numbers, negative for no expert.
        num_out_tokens: the number of rows. Copies past it are dropped, and rows past the copies are
            zero. -1 means tokens x topk for an index map; a mask is counted, which synchronises.
        max_token_num: sizes a workspace in Transformer Engine. None is needed here.
    """
    check_choice("map_type", map_type, _MAP_TYPES)
    check_count("max_token_num", max_token_num, minimum=-1)
    inp = check_floats("inp", inp, ("tokens", "hidden"))
    is_mask = map_type == "mask"
    shape = (inp.shape[0], "experts" if is_mask else "topk")
    check_shape("routing_map", routing_map, shape, inp.device)
    if routing_map.shape[1] == 0 or routing_map.numel() > _MAX_CHOICES:
        raise ValueError(
            f"routing_map has shape {list(routing_map.shape)}; it needs at least one column and "
            f"at most {_MAX_CHOICES} entries"
        )
    if not is_mask:
        check_integers("routing_map", routing_map, shape)

    slots = _slots_of_mask(routing_map) if is_mask else _slots_of_indices(routing_map)
    rows = _row_count(num_out_tokens)
    if rows < 0:
        rows = int(routing_map.count_nonzero()) if is_mask else routing_map.numel()
    row_id_map = torch.where(slots < rows, slots, -1).int().contiguous()
    return spread(inp, row_id_map, rows), row_id_map


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int | Tensor | None = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` with a mask. Returns the rows, the entry of `probs` for each, and the map."""
    rows, row_id_map = moe_permute(inp, routing_map, num_out_tokens)
    probs = check_floats("probs", probs, row_id_map.shape, inp.device)
    return rows, spread_choices(probs, row_id_map, rows.shape[0]), row_id_map


def _check_map(row_id_map: Tensor, rows: int) -> Tensor | None:
    """Raises for a malformed map. If the map cannot be read, returns whether it is malformed."""
    malformed = is_malformed_map(row_id_map, rows)
    if not _readable(row_id_map):
        return malformed
    if (row_id_map >= rows).any():
        raise ValueError(f"inp has {rows} rows but row_id_map names row {int(row_id_map.max())}")
    if malformed:
        raise ValueError("row_id_map names a row twice, or holds a value below -1")
    return None


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Sums each token's rows in FP32, giving [tokens, hidden]. A token without rows is zero.

    Args:
        inp: [rows, hidden], in the order of the `moe_permute` that returned `row_id_map`.
        merging_probs: weights for the sum, shaped like the routing map. `probs` is its old name.
        restore_shape: checked if given; the map already knows it.
    """
    refuse("moe_unpermute", pad_offsets=(pad_offsets, None))
    check_choice("map_type", map_type, _MAP_TYPES)
    weights = either("merging_probs", merging_probs, "probs", probs)
    inp = check_floats("inp", inp, ("rows", "hidden"))
    check_integers("row_id_map", row_id_map, ("tokens", "choices"), inp.device)
    rows, shape = inp.shape[0], [row_id_map.shape[0], inp.shape[1]]
    if restore_shape is not None and list(restore_shape) != shape:
        raise ValueError(f"restore_shape is {list(restore_shape)}; the result has shape {shape}")
    malformed = _check_map(row_id_map, rows)

    if weights is None:
        return merge(inp, row_id_map, malformed)
    weights = check_floats("merging_probs", weights, row_id_map.shape, inp.device)
    dtype = torch.promote_types(weights.dtype, torch.float32)
    weighted = inp * spread_choices(weights, row_id_map, rows).to(dtype)[:, None]
    return merge(weighted, row_id_map, malformed).to(inp.dtype)


def _check_chunks(rows: int, sizes: Tensor, order: Tensor) -> None:
    if (sizes < 0).any() or sizes.sum() != rows:
        raise ValueError(
            f"split_sizes is {sizes.tolist()}; expected counts that sum to inp's {rows} rows"
        )
    if sorted(order.tolist()) != list(range(len(sizes))):
        raise ValueError(f"sorted_index is {order.tolist()}; it must name each chunk once")


def _slots_of_chunks(
    inp: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Returns each row's new index, and the `malformed` flag if the host cannot check."""
    check_integers("split_sizes", split_sizes, ("chunks",))
    check_integers("sorted_index", sorted_index, split_sizes.shape)
    rows, chunks = inp.shape[0], split_sizes.shape[0]
    given = split_sizes.to(inp.device, torch.int64)
    sizes = given.clamp(0, rows)  # safe to index with, whatever they were
    named, places = sorted_index.to(inp.device).sort(stable=True)
    malformed = None
    if _readable(split_sizes, sorted_index) or chunks == 0:
        _check_chunks(rows, split_sizes, sorted_index)
    else:
        misnamed = named != torch.arange(chunks, device=inp.device)
        malformed = (misnamed | (sizes != given)).any() | (sizes.sum() != rows)
    old_ends, new_ends = sizes.cumsum(0), sizes[places.argsort()].cumsum(0)[places]
    row = torch.arange(rows, device=inp.device)
    chunk = torch.searchsorted(old_ends, row, right=True).clamp(max=chunks - 1)
    return (row + (new_ends - old_ends)[chunk])[:, None], malformed


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Splits the rows of `inp` into chunks, and joins them in the order of `sorted_index`."""
    inp = check_floats("inp", inp, ("rows", "hidden"))
    slots, malformed = _slots_of_chunks(inp, split_sizes, sorted_index)
    return spread(inp, slots, inp.shape[0], malformed)


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """`moe_sort_chunks_by_index` for `inp` and for `probs`, which has one value per row."""
    inp = check_floats("inp", inp, ("rows", "hidden"))
    rows = inp.shape[0]
    probs = check_floats("probs", probs, (rows,), inp.device)
    slots, malformed = _slots_of_chunks(inp, split_sizes, sorted_index)
    return spread(inp, slots, rows, malformed), spread_choices(probs, slots, rows, malformed)
