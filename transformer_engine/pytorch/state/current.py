"""The one global object that holds the autocast state. A ContextVar would not compile."""

from __future__ import annotations

from transformer_engine.common.arguments import env_choice
from transformer_engine.common.plan import PRECISIONS, LinearPlan


class Scope:
    """One entry into an autocast. The plan is None if it is disabled."""

    def __init__(self, plan: LinearPlan | None, precision: str | None, outer: Scope | None) -> None:
        self.plan = plan
        self.precision = precision  # takes the place of the global one, in a recomputation
        self.outer = outer
        self.left = False


class State:
    def __init__(self) -> None:
        self.scope = Scope(None, None, None)
        self.precision = env_choice("NVTE_MATMUL_PRECISION", PRECISIONS, "default")

    def current_precision(self) -> str:
        return self.scope.precision or self.precision

    def plan(self) -> LinearPlan | None:
        plan, precision = self.scope.plan, self.current_precision()
        if plan is None or plan.precision == precision:
            return plan
        return LinearPlan(plan.x, plan.w, plan.dy, precision)

    def enter(self, plan: LinearPlan | None, precision: str | None = None) -> Scope:
        scope = Scope(plan, precision or self.scope.precision, self.scope)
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
