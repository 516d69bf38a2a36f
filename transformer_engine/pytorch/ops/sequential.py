"""ops.Sequential."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.pytorch.ops.op import FusibleOperation


def _extra_counts(module: torch.nn.Module) -> tuple[int, int]:
    if isinstance(module, FusibleOperation | Sequential):
        return module.num_extra_inputs, module.num_extra_outputs
    return 0, 0


class Sequential(torch.nn.Sequential):
    """Runs operations, and any other modules, one after the other.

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

    def forward(self, input: Tensor, *extra_inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        if len(extra_inputs) != self.num_extra_inputs:
            raise ValueError(
                f"got {len(extra_inputs)} extra inputs, but the operations take "
                f"{self.num_extra_inputs}"
            )
        x, extra_outputs = input, []
        for module in self:
            takes, makes = _extra_counts(module)
            x = module(x, *extra_inputs[:takes])
            extra_inputs = extra_inputs[takes:]
            if makes:
                x, *made = x
                extra_outputs += made
        return (x, *extra_outputs) if extra_outputs else x
