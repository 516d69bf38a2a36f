"""A layer's `_extra_state`: bytes that any tensor file can hold, and that are never unpickled.

It is empty unless the layer has run under delayed scaling. Otherwise, in little-endian order:

    "OTE", then the format version as one byte
    uint32 products, uint32 steps, uint32 1 if the gradients' scales are for E5M2, 0 for E4M3
    float32 scale [3 * products], amax [3 * products] and history [3 * products, steps]
    the same three for gradients, with 2 * products
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from transformer_engine.pytorch.backends.interface import AmaxHistory
from transformer_engine.pytorch.kernels.amax_history import fitted, fresh
from transformer_engine.pytorch.kernels.delayed import (
    FORWARD_ENTRIES,
    GRADIENT_ENTRIES,
    DelayedState,
)

VERSION = 1
_MAGIC = b"OTE"
_HEADER = struct.Struct("<3sBIII")
_WAY_OUT = "Delete the `_extra_state` keys to load the weights; delayed scales settle in one step."


class Stored(NamedTuple):
    forward: AmaxHistory
    gradient: AmaxHistory
    hybrid: bool


def empty() -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu")


def encode(state: DelayedState) -> Tensor:
    if state.forward is None or state.gradient is None:
        return empty()
    header = _HEADER.pack(
        _MAGIC, VERSION, state.products, state.forward.past.shape[1], state.hybrid
    )
    floats = torch.cat([t.flatten() for t in (*state.forward, *state.gradient)])
    return torch.cat((empty().new_tensor(list(header)), floats.cpu().view(torch.uint8)))


def decode(stored: object, products: int, key: str = "_extra_state") -> Stored | None:
    """None if it is empty. Raises if it cannot be read."""
    if stored is None or (isinstance(stored, Tensor) and stored.numel() == 0):
        return None
    if isinstance(stored, Tensor) and (stored.dtype != torch.uint8 or stored.dim() != 1):
        raise ValueError(
            f"{key} is {stored.dtype} {list(stored.shape)}; it must stay the saved bytes. "
            f"{_WAY_OUT}"
        )
    data = stored.cpu() if isinstance(stored, Tensor) else empty()
    header = bytes(data[: _HEADER.size].tolist())
    if not header.startswith(_MAGIC):
        raise ValueError(
            f"{key} is not in this library's format. Transformer Engine stores its delayed-scaling "
            f"state there as a pickle, which is never loaded. {_WAY_OUT}"
        )
    _, version, stored_products, steps, hybrid = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    if version != VERSION:
        raise ValueError(
            f"{key} has format version {version}, but this release reads version {VERSION}; "
            "upgrade transformer_engine"
        )
    counts = (FORWARD_ENTRIES * stored_products, GRADIENT_ENTRIES * stored_products)
    sizes = [count * (2 + steps) for count in counts]
    if steps == 0 or len(data) != _HEADER.size + 4 * sum(sizes):
        raise ValueError(
            f"{key} has {len(data)} bytes, which its header does not describe. {_WAY_OUT}"
        )
    if stored_products != products:
        raise ValueError(
            f"{key} holds the scales of {stored_products} products, but the layer has {products}. "
            f"{_WAY_OUT}"
        )

    def history(floats: Tensor, count: int) -> AmaxHistory:
        scale, amax, past = (part.clone() for part in floats.split((count, count, count * steps)))
        return AmaxHistory(scale, amax, past.view(count, steps))

    with torch.inference_mode(False):
        forward, gradient = data[_HEADER.size :].clone().view(torch.float32).split(sizes)
        return Stored(history(forward, counts[0]), history(gradient, counts[1]), bool(hybrid))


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
