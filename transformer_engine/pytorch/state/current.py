"""The one global object that holds the autocast state. A ContextVar would not compile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from transformer_engine.common.arguments import env_choice
from transformer_engine.common.plan import PRECISIONS, LinearPlan, ScaleUpdate
from transformer_engine.common.recipe import Recipe
from transformer_engine.common.spec import CastSpec

# The delayed scales that layers found, by their state, while one outermost autocast was open.
Snapshots = dict[Any, torch.Tensor]


class Setting(NamedTuple):
    """What an autocast asks for."""

    plan: LinearPlan | None = None  # None if it is disabled
    recipe: Recipe | None = None
    scale_update: ScaleUpdate | None = None  # under delayed scaling, enabled or calibrating
    calibrating: bool = False
    group: Any = None  # over which amaxes are reduced
    graph: bool = False  # leaving it updates no scales, as when a graph is being made
    traced: bool = False  # it was entered in compiled code
    attention: str = "none"  # its quantization


class Scope:
    """One entry into an autocast, or into a checkpoint's recomputation."""

    def __init__(self, setting: Setting, outer: Scope | None) -> None:
        self.setting = setting
        self.outer = outer
        self.left = False
        # The rest is set in a recomputation, and inner scopes inherit it. The precision and the
        # scales are those of the first pass.
        self.precision: str | None = None if outer is None else outer.precision
        self.replay: list[Snapshots] | None = None if outer is None else outer.replay
        self.afterwards: set[Callable[[], None]] | None = (
            None if outer is None else outer.afterwards
        )


class WeightInit(NamedTuple):
    """What quantized_model_init asks for."""

    spec: CastSpec | None = None  # None if weights are held in high precision
    preserve: bool = False


class State:
    def __init__(self) -> None:
        self.scope = Scope(Setting(), None)
        self.precision = env_choice("NVTE_MATMUL_PRECISION", PRECISIONS, "default")
        self.snapshots: Snapshots | None = None  # None until a checkpoint needs them
        self.weight_init = WeightInit()
        self.compiled_calls = 0
        self.outer_backward = -1  # during a recomputation, the backward pass that it is part of

    def current_precision(self) -> str:
        return self.scope.precision or self.precision

    def plan(self) -> LinearPlan | None:
        plan, precision = self.scope.setting.plan, self.current_precision()
        if plan is None or plan.precision == precision:
            return plan
        return plan.with_precision(precision)

    def enter(self, setting: Setting) -> Scope:
        scope = Scope(setting, self.scope)
        self.scope = scope
        return scope

    def leave(self, scope: Scope) -> None:
        """Threads may leave in any order, so the innermost scope that is still open takes over."""
        scope.left = True
        current = self.scope
        while current.left and current.outer is not None:
            current = current.outer
        self.scope = current


STATE = State()
