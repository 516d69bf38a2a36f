"""The base of the operations."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor


class FusibleOperation(torch.nn.Module):
    """A step of `Sequential`, which also works alone.

    It is called with its input and then its extra inputs. It returns a tensor or, if it has extra
    outputs, a tuple that starts with that tensor. A subclass defines `forward`.
    """

    num_extra_inputs: ClassVar[int] = 0
    num_extra_outputs: ClassVar[int] = 0


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
