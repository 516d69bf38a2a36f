"""FusedSGD."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from transformer_engine.common.arguments import refuse
from transformer_engine.pytorch.tensor import QuantizedTensor


class FusedSGD(torch.optim.SGD):
    """PyTorch's SGD under Transformer Engine's signature. It has no master weights."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
    ) -> None:
        refuse(
            "FusedSGD",
            wd_after_momentum=(wd_after_momentum, False),
            materialize_master_grads=(materialize_master_grads, True),
            set_grad_none=(set_grad_none, None),
        )
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if any(isinstance(param, QuantizedTensor) for param in param_group["params"]):
            self.param_groups.pop()
            raise TypeError(
                "params holds a quantized tensor, which would round small updates away; use "
                "FusedAdam, or give FusedSGD master weights and call cast_master_weights_to_fp8"
            )
