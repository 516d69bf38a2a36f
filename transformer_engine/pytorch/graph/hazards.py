"""Finds, in a trial run, what a graph would get wrong without a word."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def rng_state(device: torch.device) -> bytes:
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return bytes(state.tolist())


class RefuseRedrawing(TorchDispatchMode):
    """For a backward pass. Its graph cannot rewind a generator to where the forward graph was."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._expected = device, rng_state(device)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **(kwargs or {}))
        before = rng_state(self._device)
        result = func(*args, **(kwargs or {}))
        after = rng_state(self._device)
        if after != before:
            if before != self._expected:
                raise NotImplementedError(
                    f"a checkpoint in modules draws random numbers ({func}), which a backward "
                    "graph cannot draw again; move the dropout out of the checkpoint"
                )
            self._expected = after
        return result


def check_leaves(outputs: Sequence[Tensor], known: Sequence[Tensor]) -> None:
    """Raises if the outputs depend on another tensor that needs a gradient."""
    identities = set(map(id, known))
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and id(node.variable) not in identities:
            raise ValueError(
                f"a module uses a tensor of shape {list(node.variable.shape)} that needs a "
                "gradient, but is neither one of its parameters nor in sample_args"
            )
        waiting += [following for following, _ in node.next_functions]
