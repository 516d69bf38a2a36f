"""The steps that each parameter sat out, from which Adam's bias correction gets its own count.

A parameter's count is `group["step"]` minus its missed steps. They are kept outside
`optimizer.state`, where Megatron accepts only tensors of the parameter's shape.

Format 1 of the state dict has no missed steps. Format 2 is the same, except that a group in which
a parameter has missed any holds, under "bias_correction", the tuple

    (2, the group's bias_correction, [the missed steps of each of its parameters])

A key of their own would not do. torch.distributed.checkpoint loads exactly the keys that a fresh
optimizer has, so it would either skip that key or reject every checkpoint of format 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

VERSION = 2
Count = int | Tensor  # a scalar on the device where a CUDA graph has to advance it
Group = dict[str, Any]


class MissedSteps:
    """A parameter without an entry has missed none."""

    def __init__(self) -> None:
        self._missed: dict[Tensor, Any] = {}

    def set(self, group: Group, param: Tensor, missed: Count) -> None:
        step = group.get("step", 0)
        if isinstance(step, Tensor):
            if not isinstance(self._missed.get(param), Tensor):
                self._missed[param] = torch.empty_like(step)
            self._missed[param].zero_().add_(missed)  # in place, for a graph that holds it
        elif missed:
            self._missed[param] = int(missed)
        else:
            self._missed.pop(param, None)

    def _on_device(self, group: Group, params: Sequence[Tensor]) -> list[Tensor]:
        for param in params:
            if param not in self._missed:
                self.set(group, param, 0)
        return [self._missed[param] for param in params]

    def add(self, group: Group, params: Sequence[Tensor], steps: Count) -> None:
        if not isinstance(group["step"], Tensor):
            for param in params:
                self._missed[param] = self._missed.get(param, 0) + steps
        elif params:
            increments: Any = [steps] * len(params)
            torch._foreach_add_(self._on_device(group, params), increments)

    def counts(self, group: Group, params: Sequence[Tensor]) -> list[int] | Tensor:
        """How many updates each parameter has had, the one that is under way included."""
        step = group["step"]
        if isinstance(step, Tensor):
            return step - torch.stack(self._on_device(group, params))
        if not self._missed:
            return [step] * len(params)
        # A caller may have set the group's count back.
        return [max(step - self._missed.get(param, 0), 1) for param in params]

    def encode(self, group: Group) -> Any:
        """What the state dict holds under the group's "bias_correction"."""
        missed = [int(self._missed.get(param, 0)) for param in group["params"]]
        enabled = group["bias_correction"]
        return (VERSION, enabled, missed) if any(missed) else enabled


def decode(group: Group, states: Sequence[dict[str, Any]]) -> tuple[Any, list[int]]:
    """A saved group's bias_correction and missed steps. `states` are those of its parameters."""
    stored, step = group["bias_correction"], int(group["step"])
    if not isinstance(stored, tuple | list):
        # PyTorch's optimizers keep each parameter's count in its state.
        return stored, [max(step - int(state.get("step", step)), 0) for state in states]
    if stored[0] != VERSION:
        raise ValueError(
            f"state_dict has format version {stored[0]}, but this release reads versions up to "
            f"{VERSION}; upgrade transformer_engine"
        )
    _, enabled, missed = stored
    if len(missed) != len(states):
        raise ValueError(
            f"state_dict holds the step counts of {len(missed)} parameters for a group of "
            f"{len(states)}"
        )
    return enabled, missed
