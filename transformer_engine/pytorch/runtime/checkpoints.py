"""Makes checkpoints recompute under the autocast that they were entered in.

PyTorch's checkpoint restores its own autocast but knows nothing of ours. Left alone, the second
pass would run in high precision and the gradients would belong to another function. PyTorch has no
hook for this, so a layer or an autocast first finds the checkpoints around it and pins the current
setting to each that has none. Being the first event inside, it sees the setting at their entry.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from transformer_engine.pytorch.runtime import torch_context, torch_private
from transformer_engine.pytorch.runtime.reentrant import running_functions
from transformer_engine.pytorch.runtime.state import STATE, this_thread

# The trackers of named random streams. PyTorch's checkpoint rewinds only the default ones.
TRACKERS: weakref.WeakSet[Any] = weakref.WeakSet()


class Pinned:
    """Runs functions under the setting of the moment when this was made.

    Their layers cast with the delayed scales that they had in the first pass, and record no amax.
    A tracker's streams repeat their draws.
    """

    def __init__(self, function: Any = None) -> None:
        self._function = function
        self.has_backward = True  # unless its autograd function turns out to run without gradients
        self._setting, self._precision = STATE.scope.setting, STATE.current_precision()
        self._attention_backend = this_thread().attention_backend
        self._snapshots = list(STATE.scope.replay or ())
        self._streams = [(each, each.positions()) for each in TRACKERS] if TRACKERS else []
        self.follow_scales()

    def follow_scales(self) -> bool:
        """Makes later layers snapshot their delayed scales. Returns False if they already do."""
        scope = STATE.scope
        if scope.replay is not None:
            return False
        pending = scope.pending
        if pending.snapshots is None:
            pending.snapshots = {}
        if self._snapshots and self._snapshots[-1] is pending.snapshots:
            return False
        self._snapshots.append(pending.snapshots)
        return True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(self._function, *args, **kwargs)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = this_thread()
        scope = thread.enter(self._setting)
        if scope.replay is None:
            scope.outer_backward = torch_context.backward_id()
        scope.precision, scope.replay, scope.afterwards = self._precision, self._snapshots, set()
        later = [(tracker, tracker.move_to(positions)) for tracker, positions in self._streams]
        own_backend, thread.attention_backend = thread.attention_backend, self._attention_backend
        try:
            result = function(*args, **kwargs)
        finally:
            thread.leave(scope)
            thread.attention_backend = own_backend
            for tracker, positions in later:
                tracker.move_to(positions)
        for task in scope.afterwards:
            task()
        return result

    def attach(self, node: Any) -> None:
        """Makes an autograd function's backward run under the setting."""
        self.has_backward = bool(node.next_functions)
        weak_node, kind = weakref.ref(node), type(node)  # the node must not own itself
        node.apply = lambda *gradients: self.run(kind.apply, weak_node(), *gradients)
        if hasattr(node, "apply_boxed"):  # what newer releases call for compiled code
            node.apply_boxed = lambda *boxed: self.run(kind.apply_boxed, weak_node(), *boxed)


def _pin_reentrant() -> None:
    """Pins reentrant checkpoints: any autograd function whose forward is running may be one."""
    for pinned, is_new in running_functions(Pinned):
        if not (is_new or pinned.follow_scales()):
            return


def may_have_backward() -> bool:
    """Whether gradients are enabled, here or outside the reentrant checkpoints around this call."""
    if torch.is_grad_enabled() or not torch_context.in_function_forward():
        return torch.is_grad_enabled()
    around = [pinned for pinned, _ in running_functions(Pinned)]
    return not around or around[-1].has_backward


def _checkpoint_behind(pack_hook: Any) -> Any:
    for cell in getattr(pack_hook, "__closure__", None) or ():
        try:
            if type(cell.cell_contents).__name__ == "_CheckpointFrame":
                return cell.cell_contents
        except ValueError:  # an empty cell, in somebody else's hook
            continue
    return None


def _pin_non_reentrant() -> None:
    """Pins non-reentrant checkpoints. Each is on the saved-tensor hook stack, read by popping."""
    lifted = []
    try:
        while (hooks := torch_private.top_saved_tensors_hooks(True)) is not None:
            checkpoint = _checkpoint_behind(hooks[0])
            if checkpoint is not None:
                if not isinstance(checkpoint.recompute_fn, Pinned):
                    checkpoint.recompute_fn = Pinned(checkpoint.recompute_fn)
                elif not checkpoint.recompute_fn.follow_scales():
                    return
            torch_private.pop_saved_tensors_hooks()
            lifted.append(hooks)
    finally:
        for hooks in reversed(lifted):
            torch_private.push_saved_tensors_hooks(*hooks)


def _pin() -> bool:
    if torch_context.in_function_forward():
        _pin_reentrant()
    if torch_private.top_saved_tensors_hooks(True) is not None:
        _pin_non_reentrant()
    return True


def __getattr__(name: str) -> bool:
    if name == "_pinned_by_guard":
        STATE.scope.pending.compiled_calls += 1
        return _pin()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_THIS_MODULE = sys.modules[__name__]


def pin_checkpoints() -> None:
    """Pins the setting to the enclosing checkpoints. Call it before reading or changing that."""
    if not torch.compiler.is_compiling():
        _pin()
    # Compiled code runs no Python of ours, but its guards read this attribute before every call.
    elif not _THIS_MODULE._pinned_by_guard:
        raise AssertionError
