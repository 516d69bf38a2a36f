"""A layer's `_extra_state`: bytes that any tensor file can hold.

It is empty unless the layer has run under delayed scaling. Otherwise, in little-endian order:

    "OTE", then the format version as one byte
    uint32 gemms, uint32 steps, uint32 1 if the gradients' scales are for E5M2, 0 for E4M3
    float32 scale [3 * gemms], amax [3 * gemms] and history [3 * gemms, steps]
    the same three for gradients, with 2 * gemms
"""

from __future__ import annotations

import io
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from transformer_engine.pytorch.module import pickled_state
from transformer_engine.pytorch.quant.delayed.amax_history import (
    FORWARD_ENTRIES,
    GRADIENT_ENTRIES,
    fitted,
    fresh,
)
from transformer_engine.pytorch.quant.delayed.state import DelayedState
from transformer_engine.pytorch.quant.interface import AmaxHistory

VERSION = 1
_MAGIC = b"OTE"
_HEADER = struct.Struct("<3sBIII")
_ATTACHED = "_te_extra_state"  # the attribute of a saved weight; files hold this name
_WAY_OUT = "Delete the `_extra_state` keys to load the weights; delayed scales settle in one step."


class Stored(NamedTuple):
    forward: AmaxHistory
    gradient: AmaxHistory
    hybrid: bool

    @property
    def gemms(self) -> int:
        return len(self.forward.scale) // FORWARD_ENTRIES


def empty() -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu")


def attach(weight: Tensor, encoded: Tensor | None) -> None:
    """Lets a state dict's weight carry the scales, where that dict must not have a key for them."""
    if encoded is not None and encoded.numel() > 0:
        vars(weight)[_ATTACHED] = encoded
    else:
        vars(weight).pop(_ATTACHED, None)


def attached_to(weight: object) -> Tensor | None:
    return getattr(weight, _ATTACHED, None)


def encode(state: DelayedState | Stored | None) -> Tensor:
    if state is None or state.forward is None or state.gradient is None:
        return empty()
    header = _HEADER.pack(_MAGIC, VERSION, state.gemms, state.forward.past.shape[1], state.hybrid)
    floats = torch.cat([t.flatten() for t in (*state.forward, *state.gradient)])
    return torch.cat((empty().new_tensor(list(header)), floats.cpu().view(torch.uint8)))


def _bytes_of(stored: object, key: str) -> Tensor:
    if stored is None or (isinstance(stored, Tensor) and stored.numel() == 0):
        return empty()
    if isinstance(stored, io.BytesIO):  # from Transformer Engine 1
        return empty().new_tensor(list(stored.getvalue()))
    if not isinstance(stored, Tensor):
        raise ValueError(f"{key} is a {type(stored).__name__}, not saved bytes. {_WAY_OUT}")
    if stored.dtype != torch.uint8 or stored.dim() != 1:
        raise ValueError(
            f"{key} is {stored.dtype} {list(stored.shape)}; it must stay the saved bytes. "
            f"{_WAY_OUT}"
        )
    return stored.cpu()


def _with_all_entries(history: AmaxHistory, entries: int) -> AmaxHistory:
    """An operation of Transformer Engine has no entry for y or for dx."""
    if len(history.scale) != entries - 1:
        return history
    unused = fresh(1, history.past.shape[1], history.past.device)
    return AmaxHistory(*map(torch.cat, zip(history, unused, strict=True)))


def _read_pickle(data: Tensor, key: str) -> Stored | None:
    try:
        found = pickled_state.read(bytes(data.tolist()))
    except Exception as error:
        raise ValueError(
            f"{key} is neither in this library's format nor a pickle of Transformer Engine's "
            f"scales: {error}. {_WAY_OUT}"
        ) from error
    if found is None:
        return None
    forward = _with_all_entries(found[0], FORWARD_ENTRIES)
    stored = Stored(forward, _with_all_entries(found[1], GRADIENT_ENTRIES), found[2])
    steps = forward.past.shape[1]
    expected = [(count * stored.gemms, steps) for count in (FORWARD_ENTRIES, GRADIENT_ENTRIES)]
    if not stored.gemms or [history.past.shape for history in stored[:2]] != expected:
        raise ValueError(f"{key} holds scales whose shapes no layer has. {_WAY_OUT}")
    return stored


def _read_own(data: Tensor, key: str) -> Stored:
    header = bytes(data[: _HEADER.size].tolist())
    _, version, stored_gemms, steps, hybrid = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    if version != VERSION:
        raise ValueError(
            f"{key} has format version {version}, but this release reads version {VERSION}; "
            "upgrade transformer_engine"
        )
    counts = (FORWARD_ENTRIES * stored_gemms, GRADIENT_ENTRIES * stored_gemms)
    sizes = [count * (2 + steps) for count in counts]
    if 0 in (steps, stored_gemms) or len(data) != _HEADER.size + 4 * sum(sizes):
        raise ValueError(
            f"{key} has {len(data)} bytes, which its header does not describe. {_WAY_OUT}"
        )

    def history(floats: Tensor, count: int) -> AmaxHistory:
        scale, amax, past = (part.clone() for part in floats.split((count, count, count * steps)))
        return AmaxHistory(scale, amax, past.view(count, steps))

    forward, gradient = data[_HEADER.size :].clone().view(torch.float32).split(sizes)
    return Stored(history(forward, counts[0]), history(gradient, counts[1]), bool(hybrid))


def is_own(stored: object) -> bool:
    """Whether it starts as this library's format does."""
    is_bytes = isinstance(stored, Tensor) and stored.dim() == 1
    return is_bytes and stored[: len(_MAGIC)].tolist() == list(_MAGIC)  # type: ignore[index]


def decode(stored: object, gemms: int | None, key: str = "_extra_state") -> Stored | None:
    """None if it holds no scales. Raises if it cannot be read, or is not for so many `gemms`."""
    data = _bytes_of(stored, key)
    if data.numel() == 0:
        return None
    with torch.inference_mode(False):
        found = _read_own(data, key) if is_own(data) else _read_pickle(data, key)
    if gemms == 0 and not is_own(data):
        return None  # Transformer Engine's FP8 attention has delayed scales, and ours needs none
    if found is not None and gemms not in (None, found.gemms):
        raise ValueError(
            f"{key} holds the scales of {found.gemms} GEMMs, but the layer has {gemms}. {_WAY_OUT}"
        )
    return found


def restore(state: DelayedState, stored: Stored | None) -> None:
    """None resets the scales. Writes in place where it can: a graph holds their addresses."""
    if stored is not None:
        state.hybrid = stored.hybrid
    if state.forward is None or state.gradient is None:
        if stored is not None:
            state.replace(stored.forward, stored.gradient)
        return
    held = (state.forward, state.gradient)
    steps, device = state.forward.past.shape[1], state.forward.past.device
    sources = (
        [fresh(len(old.scale), steps, device) for old in held] if stored is None else stored[:2]
    )
    with torch.inference_mode(False):
        forward, gradient = (fitted(old, sources[0].past.shape[1], device) for old in held)
    for new, source in zip((forward, gradient), sources, strict=True):
        for target, values in zip(new, source, strict=True):
            target.copy_(values)
    state.replace(forward, gradient)
