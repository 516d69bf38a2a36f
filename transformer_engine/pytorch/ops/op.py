"""The base of the operations."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor


class FusibleOperation(torch.nn.Module):
    """A step of `Sequential`, which also works alone.

    It is called with its input and then its extra inputs. It returns a tensor or, if it has extra
    outputs, a tuple that starts with that tensor. A subclass defines `forward`.
    """

    num_extra_inputs: ClassVar[int] = 0
    num_extra_outputs: ClassVar[int] = 0

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Transformer Engine saves this key, empty, even for operations that have no scales.
        key = f"{prefix}_extra_state"
        is_empty = isinstance(state_dict.get(key), Tensor) and state_dict[key].numel() == 0
        if is_empty and type(self).set_extra_state is torch.nn.Module.set_extra_state:
            del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *rest)
