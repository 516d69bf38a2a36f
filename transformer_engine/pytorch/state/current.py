"""The one global object that holds the autocast state. A ContextVar would not compile."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import torch

from transformer_engine.common.arguments import env_choice
from transformer_engine.common.plan import PRECISIONS, LinearPlan
from transformer_engine.common.recipe import Recipe

NO_BACKWARD = -1
COMPILED = -2


class Setting(NamedTuple):
    """What an autocast asks for. The plan is None if it is disabled."""

    recipe: Recipe | None = None
    plan: LinearPlan | None = None
    # The backward pass during which it was entered, NO_BACKWARD, or COMPILED if in compiled code.
    entered_in: int = NO_BACKWARD


class State:
    def __init__(self) -> None:
        self.setting = Setting()
        self.precision = env_choice("NVTE_MATMUL_PRECISION", PRECISIONS, "default")
        # (number of the next autograd node, plan from then on) for the latest forward passes.
        self.timeline: deque[tuple[int, LinearPlan | None]] = deque([(0, None)], maxlen=4096)

    def plan(self) -> LinearPlan | None:
        plan = self.setting.plan
        if plan is None or plan.precision == self.precision:
            return plan
        return plan._replace(precision=self.precision)

    def change(self, setting: Setting, precision: str) -> None:
        self.setting, self.precision = setting, precision
        if not torch.compiler.is_compiling() and running_backward() == NO_BACKWARD:
            self.timeline.append((next_node_number(), self.plan()))


def running_backward() -> int:
    """The number of the backward pass that this thread is in, or NO_BACKWARD."""
    return torch._C._current_graph_task_id()


def next_node_number() -> int:
    """Autograd numbers its nodes as it makes them, which gives forward passes a clock."""
    return int(torch._C._autograd._get_sequence_nr())


STATE = State()
