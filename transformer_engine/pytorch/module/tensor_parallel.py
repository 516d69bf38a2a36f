"""A module's tensor-parallel group, and the marks on its parameters that Megatron reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_count
from transformer_engine.pytorch.functional import parallel


class MarkedModule(torch.nn.Module):
    """Puts its marks back where PyTorch replaces or copies a parameter without its attributes."""

    _marks: Mapping[str, Mapping[str, object]] = {}

    def _mark(self, name: str, **marks: object) -> None:
        vars(getattr(self, name)).update(marks)
        if any(marks.values()):
            self._marks = {**self._marks, name: marks}

    def mark_split(self, name: str, dim: int, stride: int = 1) -> None:
        """The whole is `stride` equal runs along `dim`, and each rank holds a part of each run."""
        self._mark(name, tensor_model_parallel=True, partition_dim=dim, partition_stride=stride)

    def mark_sequence_parallel(self, name: str, is_partial: bool) -> None:
        """If true, its gradient covers this rank's tokens only, and the caller sums it."""
        self._mark(name, sequence_parallel=is_partial)

    def restore_marks(self) -> None:
        for name, marks in self._marks.items():
            if (parameter := self._parameters.get(name)) is not None:
                vars(parameter).update({**marks, **vars(parameter)})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.restore_marks()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self.restore_marks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.restore_marks()


class TensorParallelModule(MarkedModule):
    tp_group: Any = None
    tp_size = 1
    splits = False  # whether it was asked to give each rank a part
    is_split = False  # and there are several
    has_unequal_runs = False  # such as [Q; K; V] under GQA, which no stride describes

    def join_group(
        self, tp_group: Any, tp_size: int, splits: bool = True, switch: str | None = None
    ) -> None:
        """`splits` is the value of the argument `switch`, without which ranks are refused."""
        self.tp_group, self.tp_size = tp_group, check_count("tp_size", tp_size, 1)
        if tp_group is not None:
            self.tp_size = parallel.size_of("tp_group", tp_group)
            if tp_size not in (1, self.tp_size):
                raise ValueError(f"tp_size is {tp_size}, but tp_group has {self.tp_size} rank(s)")
        if self.tp_size > 1 and not splits and switch is not None:
            raise ValueError(f"tp_size={self.tp_size} needs {switch}=True")
        self.splits, self.is_split = splits, splits and parallel.is_shared(self.tp_size)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Gives the group, of `tp_size` ranks, to this module and to those inside it."""
        ranks = self.tp_size if tp_group is None else parallel.size_of("tp_group", tp_group)
        for module in self.modules():
            if isinstance(module, TensorParallelModule):
                if module.splits and module.tp_size != ranks:
                    raise ValueError(f"tp_group has {ranks} rank(s), but tp_size={module.tp_size}")
                module.tp_group = tp_group

    def group_in_use(self) -> Any:
        if self.tp_group is None:
            raise RuntimeError(
                f"{type(self).__name__} has tp_size={self.tp_size} but no tp_group; call "
                "set_tensor_parallel_group first"
            )
        return self.tp_group
