"""Gives a forward pass that PyTorch's checkpoint runs again the plan that it had the first time.

PyTorch recomputes outside our autocast. Left alone, the second pass would run in high precision
and the gradients would belong to another function.
"""

from __future__ import annotations

import torch

from transformer_engine.common.plan import LinearPlan
from transformer_engine.pytorch.state.current import (
    NO_BACKWARD,
    STATE,
    next_node_number,
    running_backward,
)

_WAY_OUT = "Use te.checkpoint, or enter the autocast inside the checkpointed function."


def _is_recomputing() -> bool:
    """Whether a backward pass is running that has not entered an autocast of its own."""
    backward = running_backward()
    return backward != NO_BACKWARD and STATE.setting.entered_in != backward


def _in_reentrant_forward() -> bool:
    # Unlike torch.no_grad, an autograd function's forward also turns off forward-mode gradients.
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _running_node_number() -> int:
    node = torch._C._current_autograd_node()
    return next_node_number() if node is None else int(node._sequence_nr())


def _plan_when_made(node_number: int) -> LinearPlan | None:
    for start, plan in reversed(STATE.timeline):
        if start <= node_number:
            return plan
    raise RuntimeError(f"a checkpoint is too many autocasts old to be recomputed. {_WAY_OUT}")


class PlanMemory:
    """The plan of a module's latest forward pass that a checkpoint might repeat."""

    def __init__(self) -> None:
        self._plan: LinearPlan | None = None
        self._used = False
        self._switched_at = -1  # when one plan last took the place of another

    def __reduce__(self) -> tuple[type[PlanMemory], tuple[()]]:
        return PlanMemory, ()  # a copy of the module has no forward pass to repeat

    def plan(self) -> LinearPlan | None:
        """The plan for the forward pass that is starting."""
        if _is_recomputing() and self._used:
            return self._recall()
        plan = STATE.plan()
        repeatable = torch.is_grad_enabled() or _in_reentrant_forward()
        if repeatable and (plan != self._plan or not self._used):
            if self._used:
                self._switched_at = next_node_number()
            self._plan, self._used = plan, True
        return plan

    def _recall(self) -> LinearPlan | None:
        node = _running_node_number()
        if node < self._switched_at and _plan_when_made(node) != self._plan:
            raise RuntimeError(
                "a layer inside torch.utils.checkpoint ran under another autocast before this "
                f"backward pass, so its recipe cannot be recovered. {_WAY_OUT}"
            )
        return self._plan


def _plan_for_compiled_code() -> LinearPlan | str | None:
    if not _is_recomputing():
        return STATE.plan()
    plan = _plan_when_made(_running_node_number())
    if _in_reentrant_forward() and plan != STATE.plan():
        return f"nested reentrant checkpoints cannot recover a compiled layer's recipe. {_WAY_OUT}"
    return plan


def __getattr__(name: str) -> LinearPlan | str | None:
    """`compiled_plan` is the plan for a compiled layer, or the reason why there is none.

    Compiled code keeps no memory per module. But the compiler guards on a module's attribute by
    reading it before every call, so one that is computed picks the right graph for a recomputation.
    """
    if name == "compiled_plan":
        return _plan_for_compiled_code()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
