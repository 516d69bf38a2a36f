"""A layer's delayed-scaling state, and when it is updated.

A cast marks its layer as due. Forward scales are updated when the outermost autocast is left, and
those of gradients when the backward pass ends, each time for all layers together.
"""

from __future__ import annotations

import ast
import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.plan import ScaleUpdate
from transformer_engine.common.recipe import Format
from transformer_engine.pytorch.backends.interface import AmaxHistory, Delayed
from transformer_engine.pytorch.kernels.amax_history import fitted, fresh, update
from transformer_engine.pytorch.state.current import STATE, Setting

# Transformer Engine's entries for each product: x, w and y; then dy and dx. y and dx stay unused.
FORWARD_ENTRIES, GRADIENT_ENTRIES = 3, 2
_GRADIENT, _OPEN_AUTOCAST = "gradient", "autocast"  # tickets; any other spells a ScaleUpdate

_serials = itertools.count()
_states: weakref.WeakValueDictionary[int, DelayedState] = weakref.WeakValueDictionary()
# A captured forward pass runs no Python, so it is due for as long as its layer lives.
_captured: weakref.WeakValueDictionary[int, DelayedState] = weakref.WeakValueDictionary()
# Ordered sets. Ranks that run the same layers must list them in the same order.
_due_forward: dict[DelayedState, None] = {}
_due_gradient: dict[DelayedState, None] = {}
_due_late: dict[DelayedState, None] = {}  # forward scales that wait for the end of backward
_scheduled_backward = -1


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _entries(scale: Tensor, amax: Tensor, first: int, count: int) -> Delayed:
    """Every product's entries start at index 0, so that all experts share their recordings."""
    if len(scale) == count:
        return Delayed(scale, amax, 0)
    return Delayed(scale[first : first + count], amax[first : first + count], 0)


class DelayedState:
    """The scales of a layer's products. It holds no tensors until delayed scaling is first used."""

    def __init__(self, products: int) -> None:
        self.products = products
        self.forward: AmaxHistory | None = None
        self.gradient: AmaxHistory | None = None
        self.rule: ScaleUpdate | None = None
        self.group: Any = None
        self._serial = next(_serials)
        self._handle = torch.tensor([self._serial], device="cpu")
        self._last_used: Tensor | None = None
        self._retired: list[object] = []  # what a captured graph may still point at
        _states[self._serial] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return DelayedState, (self.products,), {"forward": self.forward, "gradient": self.gradient}

    def replace(self, forward: AmaxHistory, gradient: AmaxHistory) -> None:
        if self._serial in _captured:
            self._retired += [self.forward, self.gradient]
        self.forward, self.gradient = forward, gradient

    def _prepare(self, rule: ScaleUpdate, group: Any, device: torch.device) -> AmaxHistory:
        self.rule, self.group, steps = rule, group, rule.history_length
        forward, gradient = self.forward, self.gradient
        if forward is not None and forward.past.shape[1] == steps and forward.past.device == device:
            return forward
        if _is_capturing(device):
            raise RuntimeError(
                "a layer's delayed scales cannot be set up while a CUDA graph is being captured; "
                "run one step under the same recipe first"
            )
        with torch.inference_mode(False):
            if forward is None or gradient is None:
                forward = fresh(FORWARD_ENTRIES * self.products, steps, device)
                gradient = fresh(GRADIENT_ENTRIES * self.products, steps, device)
            forward = fitted(forward, steps, device)
            self.replace(forward, fitted(gradient, steps, device))
        return forward

    def _open_forward(self, setting: Setting, device: torch.device) -> tuple[Tensor, Tensor]:
        """The scales that this pass casts with, and the amaxes that it raises."""
        assert setting.scale_update is not None
        forward = self._prepare(setting.scale_update, setting.group, device)
        replay = STATE.scope.replay
        if replay is not None:
            found = (snapshots[self] for snapshots in replay if self in snapshots)
            return next(found, forward.scale), torch.zeros_like(forward.amax)

        if STATE.snapshots is not None and self not in STATE.snapshots:
            STATE.snapshots[self] = forward.scale.clone()
        (_due_late if setting.traced else _due_forward)[self] = None
        if _is_capturing(device):
            _captured[self._serial] = self
        return forward.scale, forward.amax

    def _open_gradient(self) -> tuple[Tensor, Tensor]:
        assert self.gradient is not None
        _due_gradient[self] = None
        _schedule_after_backward()
        return self.gradient.scale, self.gradient.amax

    def for_forward(self, product: int, device: torch.device) -> Delayed:
        """The entry of a product's input, under the open autocast. The next is its weight's."""
        setting, first = STATE.scope.setting, FORWARD_ENTRIES * product
        if torch.compiler.is_compiling():
            ticket = _ticket(setting) if setting.traced else _OPEN_AUTOCAST
            return Delayed(self._handle, self._handle, first, ticket)
        return _entries(*self._open_forward(setting, device), first, FORWARD_ENTRIES)

    def for_gradient(self, product: int) -> Delayed:
        """The entry of the gradient of a product's output, during backward."""
        first = GRADIENT_ENTRIES * product
        if torch.compiler.is_compiling():
            return Delayed(self._handle, self._handle, first, _GRADIENT)
        return _entries(*self._open_gradient(), first, GRADIENT_ENTRIES)

    @torch.compiler.disable
    def calibrate(self, product: int, x: Tensor, w: Tensor) -> None:
        """Notes the amaxes of a product that runs in high precision."""
        _, amaxes, first, _ = self.for_forward(product, x.device)
        for entry, values in enumerate((x.detach(), w.detach()), first):
            if values.numel() > 0:
                amaxes[entry].clamp_(min=values.abs().nan_to_num(0, torch.inf).amax().float())


def _ticket(setting: Setting) -> str:
    rule = setting.scale_update
    assert rule is not None
    if setting.group is not None or callable(rule.amax_algorithm) or rule.scale_algorithm:
        raise NotImplementedError(
            "an autocast inside compiled code takes no amax_reduction_group and no function as "
            "amax_compute_algo or scaling_factor_compute_algo; enter it outside"
        )
    margin, steps = operator.index(rule.margin), operator.index(rule.history_length)  # no symbols
    return f"{margin},{rule.hybrid},{steps},'{rule.amax_algorithm}',None,{rule.reduce}"


def redeem(delayed: Delayed, device: torch.device) -> Delayed:
    """The entry that a ticket stands for, at the moment when compiled code casts."""
    state, ticket = _states[int(delayed.scales)], delayed.ticket
    if ticket == _GRADIENT:
        return Delayed(*state._open_gradient(), delayed.index)
    # The compiler moves the recomputation of a checkpoint that it traced into its backward graph.
    recomputing = STATE.scope.replay is None and torch._C._current_graph_task_id() != -1
    if recomputing and state._last_used is not None:
        return Delayed(state._last_used, torch.zeros_like(state._last_used), delayed.index)

    setting = STATE.scope.setting
    if ticket != _OPEN_AUTOCAST:
        setting = Setting(scale_update=ScaleUpdate(*ast.literal_eval(str(ticket))), traced=True)
    scale, amax = state._open_forward(setting, device)
    if delayed.index % FORWARD_ENTRIES == 0:
        state._last_used = scale.clone()
    return Delayed(scale, amax, delayed.index)


def _update(states: Iterable[DelayedState], gradient: bool) -> None:
    batches: dict[Any, list[AmaxHistory]] = defaultdict(list)
    for state in states:
        history = state.gradient if gradient else state.forward
        assert history is not None
        batches[state.rule, state.group, history.past.shape[1], history.past.device].append(history)
    for (rule, group, _, _), histories in batches.items():
        ranges = (Format.HYBRID if rule.hybrid else Format.E4M3).value
        update(histories, rule, ranges.max_bwd if gradient else ranges.max_fwd, group)


def _take(due: dict[DelayedState, None]) -> dict[DelayedState, None]:
    taken = due.copy()
    due.clear()
    return taken


@torch.compiler.disable
def _after_autocast(setting: Setting) -> None:
    due = _take(_due_forward)
    # The first pass of a reentrant checkpoint trains, although it has gradients turned off.
    in_checkpoint = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    if setting.graph or not (torch.is_grad_enabled() or in_checkpoint or setting.calibrating):
        return
    if _captured and not torch.cuda.is_current_stream_capturing():
        due |= dict.fromkeys(_captured.values())
    _update(due, gradient=False)


def after_outermost_autocast(setting: Setting) -> None:
    STATE.snapshots = None
    if _due_forward or _captured:
        _after_autocast(setting)


def _after_backward() -> None:
    _update(_take(_due_gradient), gradient=True)
    if _due_late:
        STATE.snapshots = None
        _update(_take(_due_late), gradient=False)


def _schedule_after_backward() -> None:
    global _scheduled_backward
    backward = torch._C._current_graph_task_id()
    if backward not in (-1, _scheduled_backward):
        _scheduled_backward = backward
        torch.autograd.Variable._execution_engine.queue_callback(_after_backward)
