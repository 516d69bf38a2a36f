"""ops.Sequential."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_engine.pytorch.ops.fuser import run_at
from transformer_engine.pytorch.ops.linear import run_fused
from transformer_engine.pytorch.ops.op import FusibleOperation


def _extra_counts(module: torch.nn.Module) -> tuple[int, int]:
    if isinstance(module, (FusibleOperation, Sequential)):
        return module.num_extra_inputs, module.num_extra_outputs
    return 0, 0


class Sequential(torch.nn.Sequential):
    """Runs operations, and any other modules, one after the other.

    Each run of [norm] linear [bias] [activation linear [bias]] is fused as in LayerNormMLP.

    Extra inputs go to the operations that take them, in order. If any make extra outputs, the
    result is a tuple of the output and those.
    """

    @property
    def num_extra_inputs(self) -> int:
        return sum(_extra_counts(module)[0] for module in self)

    @property
    def num_extra_outputs(self) -> int:
        return sum(_extra_counts(module)[1] for module in self)

    def __add__(self, other: torch.nn.Sequential) -> Sequential:
        return Sequential(*self, *other)

    def __mul__(self, other: int) -> Sequential:
        return Sequential(*super().__mul__(other))

    def forward(self, input: Tensor, *extra_inputs: Tensor) -> Any:
        if len(extra_inputs) != self.num_extra_inputs:
            raise ValueError(
                f"got {len(extra_inputs)} extra inputs, but the operations take "
                f"{self.num_extra_inputs}"
            )
        modules, index = list(self), 0
        x: Any = input
        extra_outputs = []
        while index < len(modules):
            run = run_at(modules, index)
            if run is not None:
                x, index = run_fused(x, run.norm, run.linears, run.activation), run.end
                continue
            takes, makes = _extra_counts(modules[index])
            x = modules[index](x, *extra_inputs[:takes])
            extra_inputs, index = extra_inputs[takes:], index + 1
            if makes:
                x, *made = x
                extra_outputs += made
        return (x, *extra_outputs) if extra_outputs else x
