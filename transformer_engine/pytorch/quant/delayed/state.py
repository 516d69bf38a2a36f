"""A layer's delayed scales, and the entries of them that its casts use."""

from __future__ import annotations

import ast
import itertools
import operator
import weakref
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.plan import ScaleUpdate
from transformer_engine.common.recipe import Format
from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch.quant.delayed import scale_updates
from transformer_engine.pytorch.quant.delayed.amax_history import (
    FORWARD_ENTRIES,
    GRADIENT_ENTRIES,
    fitted,
    fresh,
)
from transformer_engine.pytorch.quant.delayed.first_scales import (
    FirstScales,
    Progress,
    have_started,
)
from transformer_engine.pytorch.quant.interface import AmaxHistory, Delayed
from transformer_engine.pytorch.runtime import torch_context
from transformer_engine.pytorch.runtime.checkpoints import pin_checkpoints
from transformer_engine.pytorch.runtime.state import STATE, Setting

_GRADIENT, _OPEN_AUTOCAST = "gradient", "autocast"  # tickets; any other spells out an autocast

_serials = itertools.count()
_states: weakref.WeakValueDictionary[int, DelayedState] = weakref.WeakValueDictionary()


def of_product(opened: Delayed, product: int, entries: int) -> Delayed:
    """Another product's entry in the same pass, which is cheaper than opening the scales again."""
    return opened.at(entries * product)


class DelayedState:
    """The scales of a layer's products. It holds no tensors until delayed scaling is first used."""

    def __init__(self, products: int) -> None:
        self.products = products
        self.forward: AmaxHistory | None = None
        self.gradient: AmaxHistory | None = None
        self.hybrid = True  # the gradients' scales are for E5M2, not E4M3
        self.rule: ScaleUpdate | None = None
        self.group: Any = None
        self.is_sharded = False  # ranks share the amaxes of casts that have no scale yet
        self._progress: tuple[Progress, Progress] | None = None  # forward, then gradient
        self.serial = next(_serials)
        self._handle = torch.tensor([self.serial], device="cpu")
        self._retired: list[object] = []  # what a captured graph may still point at
        _states[self.serial] = self

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {"forward": self.forward, "gradient": self.gradient, "hybrid": self.hybrid}
        return DelayedState, (self.products,), kept

    def gradient_range(self) -> float:
        return Format.HYBRID.value.max_bwd if self.hybrid else Format.E4M3.value.max_bwd

    def replace(self, forward: AmaxHistory, gradient: AmaxHistory) -> None:
        """Call it also after writing to the histories that it holds."""
        if self.serial in scale_updates.captured:
            self._retired += [self.forward, self.gradient]
        self.forward, self.gradient, self._progress = forward, gradient, None

    def note_update(self, gradient: bool) -> None:
        if self._progress is not None:
            self._progress[gradient].was_updated = True

    def _prepare(self, rule: ScaleUpdate, group: Any, device: torch.device) -> AmaxHistory:
        self.rule, self.group, steps = rule, group, rule.history_length
        forward, gradient = self.forward, self.gradient
        if forward is not None and forward.past.shape[1] == steps and forward.past.device == device:
            return forward
        if torch_context.is_capturing(device):
            raise RuntimeError(
                "a layer's delayed scales cannot be set up while a CUDA graph is being captured; "
                "run one step under the same recipe first"
            )
        with torch.inference_mode(False):
            if forward is None or gradient is None:
                forward = fresh(FORWARD_ENTRIES * self.products, steps, device)
                gradient = fresh(GRADIENT_ENTRIES * self.products, steps, device)
                self.hybrid = rule.hybrid
            forward = fitted(forward, steps, device)
            self.replace(forward, fitted(gradient, steps, device))
        return forward

    def _open(self, gradient: bool, capturing: bool) -> Delayed:
        """The first entry of the forward or the gradient scales, for one pass."""
        assert self.forward is not None and self.gradient is not None and self.rule is not None
        if self._progress is None:
            self._progress = Progress(self.forward), Progress(self.gradient)
        progress = self._progress[gradient]
        if not capturing:
            progress.catch_up(self.is_sharded)
        by_history = not capturing or self.rule.scale_algorithm is not None
        first_scales = FirstScales(progress, capturing, by_history)
        return Delayed(progress.history.scale, progress.history.amax, 0, None, first_scales)

    def _open_forward(self, setting: Setting, device: torch.device) -> Delayed:
        assert setting.scale_update is not None
        scope, capturing = STATE.scope, torch_context.is_capturing(device)
        with torch_context.unseen_by_checkpoints():
            self._prepare(setting.scale_update, setting.group, device)
            opened = self._open(False, capturing)
            if scope.replay is not None:
                found = next((taken[self] for taken in scope.replay if self in taken), opened)
                return found._replace(amaxes=torch.zeros_like(opened.amaxes))
            snapshots = scope.pending.snapshots
            if snapshots is not None:
                if self not in snapshots:
                    snapshots[self] = opened._replace(scales=opened.scales.clone())
                # The host may have learnt more since, but both passes must run the same operators.
                opened = opened._replace(first_scales=snapshots[self].first_scales)
        scale_updates.mark_forward(self, setting, capturing)
        return opened

    def _open_gradient(self, spec: CastSpec) -> Delayed:
        assert self.gradient is not None
        scale = self.gradient.scale
        if self.hybrid != (spec.element == "e5m2"):
            before, self.hybrid = self.gradient_range(), not self.hybrid
            rescaled = (scale * (self.gradient_range() / before)).nan_to_num()
            scale.copy_(torch.where(have_started(self.gradient), rescaled, scale))
        self.mark_gradient()
        return self._open(True, torch_context.is_capturing(scale.device))

    def mark_gradient(self) -> None:
        scale_updates.mark_gradient(self)

    def for_forward(self, product: int, device: torch.device) -> Delayed | None:
        """The entry of a product's input, under the open autocast. The next is its weight's."""
        setting, first = STATE.scope.setting, FORWARD_ENTRIES * product
        if device.type == "meta":
            return None
        if torch.compiler.is_compiling():
            ticket = _ticket(setting) if setting.traced else _OPEN_AUTOCAST
            return Delayed(self._handle, self._handle, first, ticket)
        return self._open_forward(setting, device).at(first)

    def for_gradient(self, spec: CastSpec) -> Delayed:
        """The first entry of the gradients' scales, during backward."""
        if torch.compiler.is_compiling():
            return Delayed(self._handle, self._handle, 0, _GRADIENT)
        return self._open_gradient(spec)

    @torch.compiler.disable
    def calibrate(self, product: int, x: Tensor, w: Tensor) -> None:
        """Notes the amaxes of a product that runs in high precision."""
        delayed = self.for_forward(product, x.device)
        for offset, values in enumerate((x.detach(), w.detach())):
            if delayed is not None and values.numel() > 0:
                amax = values.abs().nan_to_num(0, torch.inf).amax().float()
                delayed.amaxes[delayed.index + offset].clamp_(min=amax)


def _ticket(setting: Setting) -> str:
    rule = setting.scale_update
    assert rule is not None
    if setting.group is not None or callable(rule.amax_algorithm) or rule.scale_algorithm:
        raise NotImplementedError(
            "an autocast inside compiled code takes no amax_reduction_group and no function as "
            "amax_compute_algo or scaling_factor_compute_algo; enter it outside"
        )
    margin, steps = operator.index(rule.margin), operator.index(rule.history_length)  # no symbols
    fields = f"{margin},{rule.hybrid},{steps},'{rule.amax_algorithm}',None,{rule.reduce}"
    return f"{torch.is_grad_enabled()},{fields}"


def redeem(delayed: Delayed, spec: CastSpec, device: torch.device) -> Delayed:
    """The entry that a ticket stands for, at the moment when compiled code casts."""
    state, ticket = _states[int(delayed.scales)], str(delayed.ticket)
    if ticket == _GRADIENT:
        return state._open_gradient(spec).at(delayed.index)
    scale_updates.before_compiled_cast()
    # The backward graph may repeat this cast, so the compiled function counts as a checkpoint.
    pin_checkpoints()
    setting = STATE.scope.setting
    if ticket != _OPEN_AUTOCAST:
        grad_enabled, *rule = ast.literal_eval(ticket)
        trains = grad_enabled or torch_context.in_function_forward()
        setting = Setting(scale_update=ScaleUpdate(*rule), graph=not trains, traced=True)
    return state._open_forward(setting, device).at(delayed.index)
