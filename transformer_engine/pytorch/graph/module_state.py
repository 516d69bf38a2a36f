"""The tensors of a module that a graph points at, and keeping trial runs away from them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.pytorch.module import extra_state
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule
from transformer_engine.pytorch.quant.delayed.amax_history import fitted
from transformer_engine.pytorch.quant.delayed.state import DelayedState
from transformer_engine.pytorch.tensor import QuantizedTensor


def main_grad_of(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "main_grad", None)


def _address(tensor: Tensor | None) -> object:
    if tensor is None:
        return None
    if isinstance(tensor, QuantizedTensor):
        return [held.data_ptr() for held in tensor._held().values()]
    return tensor.data_ptr()


def _slots(module: torch.nn.Module, kind: str) -> list[tuple[dict[str, Any], str]]:
    tables = [getattr(each, kind) for each in module.modules()]
    return [(table, name) for table in tables for name in table if table[name] is not None]


def _scalings(module: torch.nn.Module) -> list[DelayedState]:
    layers = [each for each in module.modules() if isinstance(each, TransformerEngineBaseModule)]
    return [layer._scaling for layer in layers]


class ModuleTensors:
    """A module's parameters and buffers, read where they are registered."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._parameters, self._buffers = _slots(module, "_parameters"), _slots(module, "_buffers")
        distinct = {id(table[name]): (table, name) for table, name in self._parameters}
        self._distinct, self._scalings = list(distinct.values()), _scalings(module)
        # Autograd runs on these, so that no gradient reaches a parameter and no hook of it runs.
        self.aliases = [self._alias(param) for param in self.parameters()]

    @staticmethod
    def _alias(param: Tensor) -> Tensor:
        alias = torch.nn.Parameter(param.detach(), param.requires_grad)
        vars(alias).update(vars(param))
        if hasattr(alias, "grad_added_to_main_grad"):  # to see which layers set it
            alias.grad_added_to_main_grad = False
        return alias

    def parameters(self) -> list[Tensor]:
        return [table[name] for table, name in self._distinct]

    def addresses(self) -> list[object]:
        """Changes whenever a graph that was captured before no longer fits."""
        tensors = [table.get(name) for table, name in (*self._parameters, *self._buffers)]
        held: list[object] = [
            None if t is None else (_address(t), t.requires_grad, _address(main_grad_of(t)))
            for t in tensors
        ]
        used = [(state.rule, state.forward) for state in self._scalings]
        return held + [(rule, history.past.data_ptr()) for rule, history in used if history]

    @contextlib.contextmanager
    def aliased(self) -> Iterator[None]:
        alias_of = dict(zip(map(id, self.parameters()), self.aliases, strict=True))
        originals = [table[name] for table, name in self._parameters]
        try:
            for (table, name), param in zip(self._parameters, originals, strict=True):
                table[name] = alias_of[id(param)]
            yield
        finally:
            for (table, name), param in zip(self._parameters, originals, strict=True):
                table[name] = param


def _restore_scales(state: DelayedState, encoded: Tensor) -> None:
    """Restores delayed scales in place, for the graph. The history's length may have changed."""
    stored = extra_state.decode(encoded, state.gemms)
    if stored is not None and state.forward is not None:
        form = (state.forward.past.shape[1], state.forward.past.device)
        forward, gradient = fitted(stored.forward, *form), fitted(stored.gradient, *form)
        stored = stored._replace(forward=forward, gradient=gradient)
    extra_state.restore(state, stored)


@contextlib.contextmanager
def preserved(modules: Sequence[torch.nn.Module], device: torch.device) -> Iterator[None]:
    """Undoes changes to buffers, main_grad, scaling state and the generators, in place."""
    whole = torch.nn.ModuleList(modules)
    main_grads = [main_grad_of(param) for param in whole.parameters()]
    tensors = [*whole.buffers(), *(grad for grad in main_grads if grad is not None)]
    values = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    scales = {state: extra_state.encode(state) for state in _scalings(whole)}
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        with torch.no_grad():
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)
        for state, encoded in scales.items():
            _restore_scales(state, encoded)
