"""Loading with torch.distributed.checkpoint. Importing that is slow, so the package does not."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan


class LoadPlanner(DefaultLoadPlanner):
    """Gives each `_extra_state` its saved size, since a fresh layer has no delayed scales yet."""

    def create_local_plan(self) -> LoadPlan:
        saved: dict[str, Any] = {} if self.metadata is None else self.metadata.state_dict_metadata
        for key, value in self.state_dict.items():
            is_ours = key.endswith("_extra_state") and type(value) is Tensor
            if is_ours and isinstance(saved.get(key), TensorStorageMetadata):
                value.resize_(saved[key].size)
        return super().create_local_plan()
