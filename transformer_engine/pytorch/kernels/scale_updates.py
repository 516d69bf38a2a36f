"""When delayed scales are updated.

A cast marks its layer as due. Forward scales are updated when the outermost autocast is left, and
those of gradients when the backward pass ends, each time for all layers together.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch

from transformer_engine.common.plan import ScaleUpdate
from transformer_engine.common.recipe import Format
from transformer_engine.pytorch.kernels.amax_history import spans_ranks, update
from transformer_engine.pytorch.state import situation
from transformer_engine.pytorch.state.current import STATE, Setting

if TYPE_CHECKING:
    from transformer_engine.pytorch.kernels.delayed import DelayedState

    _States = dict[int, DelayedState]  # by serial number

_due_forward: _States = {}
_due_gradient: _States = {}
# An autocast in compiled code has no exit to run. Its scales wait for the end of the backward pass,
# or for the next compiled call.
_due_late: _States = {}
_late_call = _scheduled_backward = -1
# A captured forward pass runs no Python, so it is due for as long as its layer lives.
captured: weakref.WeakValueDictionary[int, DelayedState] = weakref.WeakValueDictionary()
# A layer that was once reduced over ranks is part of every later reduction, so that a rank may skip
# it. These are never dropped, since ranks would not collect them at the same moment.
_reduced: _States = {}


def _take(due: _States) -> _States:
    taken = due.copy()
    due.clear()
    return taken


def _update(due: _States, gradient: bool, *more: tuple[ScaleUpdate | None, Any]) -> None:
    """`more` are (rule, group) pairs whose reduction runs even if none of their layers is due."""
    for serial, state in due.items():
        if state.rule is not None and state.rule.reduce and spans_ranks(state.group):
            _reduced[serial] = state
    reductions = {(state.rule, state.group) for state in due.values()}.union(more)
    due |= {n: state for n, state in _reduced.items() if (state.rule, state.group) in reductions}

    batches = defaultdict(list)
    for _, state in sorted(due.items()):
        history = state.gradient if gradient else state.forward
        if history is not None and state.rule is not None:
            largest = state.gradient_range() if gradient else Format.E4M3.value.max_fwd
            form = history.past.shape[1], history.past.device
            batches[state.rule, state.group, largest, form].append(history)
    with situation.unseen_by_checkpoints():
        for (rule, group, largest, _), histories in batches.items():
            update(histories, rule, largest, group)


def mark_forward(state: DelayedState, setting: Setting, capturing: bool) -> None:
    global _late_call
    if not setting.traced:
        _due_forward[state.serial] = state
    elif not setting.graph:
        _due_late[state.serial], _late_call = state, STATE.compiled_calls
    if capturing:
        captured[state.serial] = state


@torch.compiler.disable
def _after_autocast(setting: Setting, failed: bool) -> None:
    due = _take(_due_forward)
    trains = torch.is_grad_enabled() or situation.in_function_forward()
    if failed or setting.graph or not (trains or setting.calibrating):
        return
    if captured and not torch.cuda.is_current_stream_capturing():
        due |= captured
    _update(due, False, (setting.scale_update, setting.group))


def after_outermost_autocast(setting: Setting, failed: bool) -> None:
    scope = STATE.scope
    if scope.replay is not None:
        scope.replay = scope.replay[1:]  # the first pass had new scales from here on
        return
    STATE.snapshots = None
    if setting.scale_update is not None or _due_forward or captured:
        _after_autocast(setting, failed)


def _update_late() -> None:
    if _due_late:
        STATE.snapshots = None
        _update(_take(_due_late), False)


def before_compiled_cast() -> None:
    if _late_call != STATE.compiled_calls and STATE.scope.replay is None:
        _update_late()


def _after_backward() -> None:
    _update(_take(_due_gradient), True)
    _update_late()


def _schedule_after_backward() -> None:
    global _scheduled_backward
    # A reentrant checkpoint runs a backward pass of its own, whose end is not the end.
    afterwards = STATE.scope.afterwards
    if afterwards is not None:
        afterwards.add(_schedule_after_backward)
    elif situation.backward_id() not in (-1, _scheduled_backward):
        _scheduled_backward = situation.backward_id()
        torch.autograd.Variable._execution_engine.queue_callback(_after_backward)


def mark_gradient(state: DelayedState) -> None:
    _due_gradient[state.serial] = state
    _schedule_after_backward()
