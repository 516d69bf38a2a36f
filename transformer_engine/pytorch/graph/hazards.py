"""Detects, in a trial run, what a CUDA graph would silently get wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.pytorch.runtime import torch_private


def rng_state(device: torch.device) -> bytes:
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return bytes(state.tolist())


def refuse_redrawing(device: torch.device) -> Any:
    """Returns a dispatch mode that raises if a backward pass repeats the forward's random draws.

    A backward graph cannot rewind a generator to where the forward graph was.
    """
    expected = rng_state(device)

    class RefuseRedrawing(torch_private.TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            nonlocal expected
            if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
                return func(*args, **(kwargs or {}))
            before = rng_state(device)
            result = func(*args, **(kwargs or {}))
            after = rng_state(device)
            if after != before:
                if before != expected:
                    raise NotImplementedError(
                        f"a checkpoint in modules draws random numbers ({func}), which a backward "
                        "graph cannot draw again; move the dropout out of the checkpoint"
                    )
                expected = after
            return result

    return RefuseRedrawing()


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
