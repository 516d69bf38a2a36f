"""Finds the autograd functions whose forward is running. Any of them may be a reentrant checkpoint.

Each has a frame of `Function.apply` on the stack. Its context, which is also its node in the graph,
is made in C++, and Python sees it only as an argument of `forward` or of `setup_context`.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd import Function

from transformer_engine.pytorch.runtime import torch_private
from transformer_engine.pytorch.runtime.threads import frames_from

# Under this key, the frame of `apply` holds what waits for its context. So it ends with the call.
_WAITING = "<transformer_engine>"


def _among_arguments(frame: FrameType, kind: type) -> Any:
    """Finds the context among a frame's variables. A decorator's wrapper has it in `*args`."""
    for value in frame.f_locals.values():
        first = value[0] if type(value) is tuple and value else value
        if type(first) is kind:
            return first
    return None


def _among_new_objects(kind: Any) -> Any:
    """Finds the context through `gc`, if forward dropped it or its compiled code has not begun."""
    for generation in range(3):
        running: list[Any] = []
        for node in gc.get_objects(generation):
            if type(node) is kind and "apply" not in vars(node):  # else it was found before
                with contextlib.suppress(RuntimeError):  # its graph has been freed
                    if not node._input_metadata:  # which is set when forward returns
                        running.append(node)
        if running:
            return max(running, key=lambda node: node._sequence_nr())
    return None


def _watch_setup_context(function: Any) -> None:
    """Wraps the function's `setup_context` once, to hand the context to the value that waits."""
    own = function.setup_context
    if hasattr(own, "_hands_over_context"):
        return

    @functools.wraps(own)
    def setup_context(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            caller = sys._getframe(1)
            if caller.f_code is torch_private.function_apply_code and _WAITING in caller.f_locals:
                caller.f_locals[_WAITING].attach(ctx)
        return own(ctx, *args, **kwargs)

    setup_context._hands_over_context = True  # type: ignore[attr-defined]
    function.setup_context = staticmethod(setup_context)


def running_functions(make: Callable[[], Any]) -> Iterator[tuple[Any, bool]]:
    """Yields (value, whether it is new) for each running function, from the innermost outwards.

    The value comes from `make`, once in each call of the function. Its `attach` is called with the
    function's context before `apply` returns.
    """
    callee, apply_code = sys._getframe(), torch_private.function_apply_code
    for frame in frames_from(callee.f_back):
        if frame.f_code is apply_code:
            variables = frame.f_locals
            is_new = _WAITING not in variables
            if is_new:
                variables[_WAITING] = value = make()
                function = variables[apply_code.co_varnames[0]]
                if function.setup_context is not Function.setup_context:
                    _watch_setup_context(function)
                else:
                    kind = function._backward_cls
                    ctx = _among_arguments(callee, kind) or _among_new_objects(kind)
                    if ctx is not None:
                        value.attach(ctx)
            yield variables[_WAITING], is_new
        callee = frame
