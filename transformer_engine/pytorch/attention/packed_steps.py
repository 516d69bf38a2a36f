"""Steps of a KV cache whose new tokens are packed (thd).

Sequences that add similar numbers of tokens are padded and attend together. So the single tokens
of decoding take the decoding kernels, and are not padded to the length of a prompt beside them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.interface import FEW_QUERIES
from transformer_engine.pytorch.attention.layer_cache import LayerCache


class Group(NamedTuple):
    longest: int  # the most tokens that one of its sequences adds
    end: int | None  # the longest of its sequences, if the host knows
    # None is every sequence that adds up to `longest` tokens. Those are read in place.
    sequences: Tensor | None = None


def group_by_length(added: list[int], totals: list[int], device: torch.device) -> list[Group]:
    """Makes one group for up to FEW_QUERIES new tokens, and one for each larger power of two."""
    members: dict[int, list[int]] = {}
    for sequence, count in enumerate(added):
        if count:
            members.setdefault((max(count, FEW_QUERIES) - 1).bit_length(), []).append(sequence)
    groups: list[Group] = []
    for _, sequences in sorted(members.items()):
        longest, end = (max(counts[i] for i in sequences) for counts in (added, totals))
        in_place = longest <= FEW_QUERIES or len(sequences) == len(added)
        indices = None if in_place else torch.tensor(sequences, device=device)
        groups.append(Group(longest, end, indices))
    return groups


def attend_in_groups(
    cache: LayerCache,
    q: Tensor,
    added: Tensor,
    totals: Tensor,
    groups: list[Group],
    options: dict[str, Any],
) -> Tensor:
    """Pads each group's queries to bshd, attends, and scatters the results back to thd."""
    tokens, slopes = q.shape[0], options["alibi_slopes"]
    out = q.new_zeros(tokens + 1, q.shape[1], cache.values.shape[3])  # padding goes to the last
    all_starts = added.cumsum(0) - added
    for longest, end, sequences in groups:
        starts, counts, lengths, own = all_starts, added, totals, options
        if sequences is not None:
            starts, counts, lengths = starts[sequences], counts[sequences], lengths[sequences]
            if slopes is not None and slopes.dim() == 2:
                own = options | {"alibi_slopes": slopes.expand(len(added), -1)[sequences]}
        elif end is not None:
            is_member = (added > 0) & (added <= longest)
            counts, lengths = counts * is_member, lengths * is_member
        steps = torch.arange(longest, device=q.device)
        index = (starts[:, None] + steps).where(steps < counts[:, None], tokens)
        out[index] = cache.attend(
            q[index.clamp(max=tokens - 1)], counts, lengths, end, own, sequences
        )
    return out[:tokens]
