"""Turns transformers' masks, cu_seq_lens and position_ids into options of the attention function.

Eager code reads them once in each pass through the model. A mask that only spells out a causal
mask, a window or packed documents is replaced by those, for the kernels that take no mask.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from transformer_engine.pytorch.attention.huggingface.models import RUNNING_PASS
from transformer_engine.pytorch.attention.interface import FEW_QUERIES, UNBOUNDED
from transformer_engine.pytorch.attention.readings import can_read, read_once
from transformer_engine.pytorch.attention.sparse.mask_lists import mask_options
from transformer_engine.pytorch.runtime import torch_private

_HIDING_BIAS = -6e4  # FP16 can hold it; an additive mask hides with this or less
_NO_MASK = (
    "position_ids start again within a row, but attention has no mask that keeps the documents "
    "apart; in compiled or captured code, pass use_cache=False or cu_seq_lens_q"
)


class Request(NamedTuple):
    """The sizes and options of a call."""

    batch: int
    queries: int
    keys: int
    causal: bool  # `causal` and `reach` apply only if there is no mask
    reach: int  # of a sliding window, to either side
    can_pack: bool  # the other options allow thd
    as_lists: bool  # a fused kernel takes a mask as block lists
    device: torch.device


class Documents(NamedTuple):
    """Packed documents, whose tokens are counted through all rows of the batch."""

    cu_seqlens_q: Tensor | None
    cu_seqlens_kv: Tensor | None
    max_seqlen_q: int | None
    max_seqlen_kv: int | None


class Layout(NamedTuple):
    options: dict[str, Any]  # of the attention function; with cu_seqlens_q the rows are joined
    keys: int  # no later key is seen


def _band(request: Request) -> dict[str, Any]:
    return {"causal": request.causal, "bottom_right": True}


def _packed(request: Request, documents: Documents) -> Layout:
    window = {"window": (request.reach, request.reach)}
    return Layout(_band(request) | window | documents._asdict(), request.keys)


def _documents_from(starts: Tensor, device: torch.device) -> Documents:
    """Builds cu_seqlens from booleans [b, s] on the CPU that mark each document's first token."""
    offsets = pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())
    longest, on_device = int(offsets.diff().max()), offsets.to(device, torch.int32)
    return Documents(on_device, on_device, longest, longest)


def restarts(positions: Tensor, visible: Tensor | None) -> Tensor:
    """Marks the tokens [b, s] whose position starts again although they see earlier tokens.

    Padding is not marked, nor are tokens that the mask already separates from the earlier ones.
    """
    if visible is None:
        return pad(positions[:, 1:] == positions.amin(1, keepdim=True), (1, 0))
    # The queries are the first keys, unless they continue a cache. Then they see later keys.
    queries = visible.shape[2]
    is_first_step = ~visible[..., queries:].any()
    visible = visible[..., :queries]
    real = visible.diagonal(0, 2, 3).any(1) & is_first_step
    lowest = positions.where(real, torch.iinfo(positions.dtype).max).amin(1, keepdim=True)
    return real & (positions == lowest) & visible.tril(-1).any(3).any(1)


def _same_document(
    request: Request, visible: Tensor | None, documents: Documents, positions: Tensor | None
) -> Tensor | None:
    """Returns booleans [b, 1, sq, skv], or None if nothing marks documents."""
    if documents.cu_seqlens_q is not None and documents.cu_seqlens_kv is not None:
        of_q, of_kv = (
            torch.bucketize(
                torch.arange(request.batch * length, device=request.device).view(-1, length),
                offsets.to(request.device),
                right=True,
            )
            for offsets, length in (
                (documents.cu_seqlens_q, request.queries),
                (documents.cu_seqlens_kv, request.keys),
            )
        )
    elif positions is not None:
        of_q = restarts(positions, visible).cumsum(1)
        of_kv = pad(of_q, (0, request.keys - request.queries))
    else:
        return None
    return of_q[:, None, :, None] == of_kv[:, None, None, :]


def _implied_mask(request: Request) -> Tensor:
    """Materializes the boolean mask that a mask of None stands for."""
    shape = 1, 1, request.queries, request.keys
    visible = torch.ones(shape, dtype=torch.bool, device=request.device)
    return visible.tril(request.keys - request.queries) if request.causal else visible


def _within_documents(
    request: Request, mask: Tensor, documents: Documents, positions: Tensor | None
) -> Tensor:
    mask = mask.expand(-1, -1, request.queries, request.keys) if positions is not None else mask
    is_bool = mask.dtype == torch.bool
    visible = None if positions is None else mask if is_bool else mask > _HIDING_BIAS
    same = _same_document(request, visible, documents, positions)
    return mask if same is None else mask.where(same, False if is_bool else -torch.inf)


def _applied(request: Request, mask: Tensor) -> Layout:
    if mask.dtype != torch.bool:
        return Layout({"bias": mask}, request.keys)
    options = mask_options(~mask, request.queries, request.keys, request.as_lists)
    return Layout(options, request.keys)


def _key_ranges(visible: Tensor) -> Tensor:
    """Returns [3, b, h, sq] on the CPU: each query's first key, end of keys and key count."""
    flags = visible.to(torch.uint8)
    end = visible.shape[3] - flags.flip(3).argmax(3)
    return torch.stack([flags.argmax(3), end, torch.count_nonzero(visible, 3)]).cpu()


def _without_mask(request: Request, visible: Tensor) -> Layout | None:
    """Finds a window and documents that are equivalent to the mask, or returns None."""
    queries = request.queries
    first, end, count = _key_ranges(visible.expand(-1, -1, queries, request.keys))
    if not torch.equal(end - first, count):
        return None
    keys = int(end.max())
    own = torch.arange(keys - queries, keys, device="cpu")  # each query's place among the keys
    left, right = (max(int(x.max()), 0) for x in (own - first, end - 1 - own))
    options = {"causal": right == 0, "window": (left, right), "bottom_right": True}
    lowest, highest = (own - left).clamp(min=0), (own + right + 1).clamp(max=keys)
    if ((first == lowest) & (end == highest)).all():
        return Layout(options, keys)
    if not (request.can_pack and queries == keys):
        return None

    starts = (first[:, 0] == own) & (pad(end[:, 0, :-1], (1, 0)) == own)
    ends = pad(starts[:, 1:], (0, 1), value=True)
    lowest = lowest.maximum(own.where(starts, 0).cummax(1).values)
    highest = highest.minimum((own + 1).where(ends, keys).flip(1).cummin(1).values.flip(1))
    if not ((first == lowest[:, None]) & (end == highest[:, None])).all():
        return None
    documents = _documents_from(starts.expand(request.batch, -1), request.device)
    window = tuple(UNBOUNDED if n + 1 == documents.max_seqlen_q else n for n in (left, right))
    return Layout(options | {"window": window} | documents._asdict(), keys)


def _read_mask(
    request: Request, mask: Tensor, documents: Documents, positions: Tensor | None
) -> Layout | None:
    """Reads the mask's values. Returns None for an additive mask that is also a bias."""
    is_bool = mask.dtype == torch.bool
    if not is_bool:
        visible = mask == 0
        if not (visible | (mask <= _HIDING_BIAS)).all():
            return None
        mask = visible
    mask = _within_documents(request, mask, documents, positions)
    if is_bool and request.queries <= FEW_QUERIES < request.keys:
        return _applied(request, mask)  # the decoding kernels take it without a wait
    return _without_mask(request, mask) or _applied(request, mask)


def _read_positions(request: Request, positions: Tensor) -> Layout:
    starts = restarts(positions.cpu(), None)
    if not starts.any():
        return Layout(_band(request), request.keys)
    if not request.can_pack:
        none = Documents(None, None, None, None)
        return _applied(
            request, _within_documents(request, _implied_mask(request), none, positions)
        )
    starts[:, 0] = True
    return _packed(request, _documents_from(starts.expand(request.batch, -1), request.device))


def _marks_documents(request: Request, positions: object) -> bool:
    """Whether these are the positions of a causal model's queries."""
    if not (
        isinstance(positions, Tensor) and request.causal and 1 < request.queries <= request.keys
    ):
        return False
    shaped = positions.dim() == 2 and positions.shape[0] in (1, request.batch)
    return shaped and positions.shape[1] == request.queries and not positions.is_floating_point()


def layout_of(
    module: torch.nn.Module,
    request: Request,
    mask: Tensor | None,
    documents: Documents,
    position_ids: Tensor | None,
) -> Layout:
    """Returns the options for a call. `mask` is 4-D, and is additive or True for seen keys."""
    has_offsets = documents.cu_seqlens_q is not None
    if has_offsets and documents.cu_seqlens_kv is None:
        documents = documents._replace(cu_seqlens_kv=documents.cu_seqlens_q)
    is_marked = not has_offsets and _marks_documents(request, position_ids)
    positions = position_ids if is_marked else None
    is_untold = position_ids is None and not has_offsets and request.causal
    if is_untold and (starts := RUNNING_PASS.unmasked_starts) is not None:
        torch_private.assert_async(~starts.any(), _NO_MASK)
    if mask is None and request.keys != request.queries:
        positions = None  # the tokens continue a cache
    if mask is None and has_offsets:
        if request.can_pack:
            return _packed(request, documents)
        mask = _implied_mask(request)
    if mask is None:
        if positions is None:
            return Layout(_band(request), request.keys)
        if can_read(positions):
            return read_once(
                module, positions, (), request, lambda: _read_positions(request, positions)
            )
        torch_private.assert_async(~restarts(positions, None).any(), _NO_MASK)
        return Layout(_band(request), request.keys)

    layout = None
    if can_read(mask) and mask.numel() and not mask.requires_grad:
        others = positions, *documents[:2]
        layout = read_once(
            module, mask, others, request, lambda: _read_mask(request, mask, documents, positions)
        )
    return layout or _applied(request, _within_documents(request, mask, documents, positions))
