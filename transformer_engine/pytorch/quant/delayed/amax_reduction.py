"""Reduces the amaxes of delayed scaling over ranks.

A layer that was once reduced is part of every later reduction of its kind, so that a rank may skip
it. Ranks collect a dropped layer at different moments, yet must agree on the all-reduce's size. So
the layer is freed, and zeros take its place in the message.
"""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from transformer_engine.common.plan import ScaleUpdate
from transformer_engine.pytorch.quant.delayed.amax_history import (
    FORWARD_ENTRIES,
    GRADIENT_ENTRIES,
    spans_ranks,
)
from transformer_engine.pytorch.runtime import torch_private
from transformer_engine.pytorch.runtime.state import Setting

if TYPE_CHECKING:
    from transformer_engine.pytorch.quant.delayed.state import DelayedState

    _States = dict[int, DelayedState]  # by serial number

_orders = itertools.count()


class Reduction:
    """The layers whose amaxes share one all-reduce: those of one rule and process group."""

    def __init__(self, rule: ScaleUpdate, group: Any) -> None:
        self.order = next(_orders)  # all ranks run their reductions in this order
        self.captured = False  # a CUDA graph runs one of its layers, unseen by Python
        self._rule, self._group = rule, weakref.ref(group)
        self._states: weakref.WeakValueDictionary[int, DelayedState] = weakref.WeakValueDictionary()
        # By serial number, the position of a layer's first GEMM in the message.
        self._places: dict[int, int] = {}
        self._gemms = 0  # of all that ever joined
        self._device: torch.device | None = None

    def join(self, state: DelayedState) -> None:
        assert state.forward is not None
        self._device = state.forward.amax.device
        if state.serial not in self._places:
            self._states[state.serial], self._places[state.serial] = state, self._gemms
            self._gemms += state.gemms

    def run(self, gradient: bool) -> _States:
        """Returns the layers whose amaxes were reduced."""
        if self._gemms == 0:
            return {}
        alive, group = dict(self._states), self._group()
        if len(alive) < len(self._places):
            self._places = {serial: self._places[serial] for serial in alive}
        entries = GRADIENT_ENTRIES if gradient else FORWARD_ENTRIES
        message = torch.zeros(entries * self._gemms, dtype=torch.float32, device=self._device)
        states, amaxes, cuts = {}, [], list[int]()
        for serial, state in alive.items():
            history = state.gradient if gradient else state.forward
            if history and state.rule == self._rule and (state.group or dist.group.WORLD) is group:
                states[serial] = state
                amaxes.append(history.amax)
                first = entries * self._places[serial]
                cuts += (first, first + entries * state.gemms)
        parts = message.tensor_split(cuts)[1::2]
        if amaxes:
            torch._foreach_copy_(parts, amaxes)
        dist.all_reduce(message, dist.ReduceOp.MAX, group)
        if amaxes:
            torch._foreach_copy_(amaxes, parts)
        # Frees it now. The process group's thread drops its reference at some later time.
        message.set_()  # type: ignore[call-overload]
        return states


BY_GROUP: weakref.WeakKeyDictionary[Any, dict[ScaleUpdate, Reduction]] = weakref.WeakKeyDictionary()


def reduction_for(rule: ScaleUpdate | None, group: Any) -> Reduction | None:
    """None if the rule reduces nothing, or there is one rank. No group means the default group."""
    if rule is None or not (rule.reduce and spans_ranks(group)):
        return None
    group = group or dist.group.WORLD
    by_rule = BY_GROUP.setdefault(group, {})
    if rule not in by_rule:
        by_rule[rule] = Reduction(rule, group)
    return by_rule[rule]


def _join(state: DelayedState) -> Reduction | None:
    reduction = reduction_for(state.rule, state.group)
    if reduction is not None:
        reduction.join(state)
    return reduction


def join_captured(state: DelayedState) -> None:
    reduction = _join(state)
    if reduction is not None:
        reduction.captured = True


def _captured_reductions() -> list[Reduction]:
    """The reductions that a CUDA graph feeds, in groups that have not been destroyed."""
    groups = [group for group in BY_GROUP if group in torch_private.distributed_world.pg_map]
    return [each for group in groups for each in BY_GROUP[group].values() if each.captured]


def reduce(due: _States, gradient: bool, autocast: Setting | None) -> _States:
    """Runs the reductions of the due layers. Returns all the layers that took part.

    Leaving `autocast` also runs its own reduction and those of CUDA graphs, even with no layer due.
    """
    wanted = {_join(state) for _, state in sorted(due.items())}
    if autocast is not None:
        wanted.add(reduction_for(autocast.scale_update, autocast.group))
        replayed = _captured_reductions()
        if replayed and not torch.cuda.is_current_stream_capturing():
            wanted.update(replayed)
    reduced: _States = {}
    for reduction in sorted(filter(None, wanted), key=lambda reduction: reduction.order):
        reduced |= reduction.run(gradient)
    return reduced
