"""What the layers that multiply by weights share: their parameters, and the way to `linear`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_callable, check_choice
from transformer_engine.common.plan import LinearPlan
from transformer_engine.pytorch.functional.linear import Dense
from transformer_engine.pytorch.kernels import Delayed, Quantized, is_traced, place
from transformer_engine.pytorch.module import extra_state, packed_weights
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule, materialize
from transformer_engine.pytorch.module.weight_cache import WeightCache
from transformer_engine.pytorch.state import situation
from transformer_engine.pytorch.state.current import STATE
from transformer_engine.pytorch.tensor import QuantizedTensor

DEFAULT_INIT_STD = 0.023
InitMethod = Callable[[Tensor], object]


def _default_init(weight: Tensor) -> None:
    weight.normal_(0, DEFAULT_INIT_STD)


class DenseModule(TransformerEngineBaseModule):
    """A subclass adds its parameters, calls `initialize`, and in forward hands `dense(...)` of
    each weight to `linear`."""

    def __init__(
        self,
        products: int,
        name: str | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        save_original_input: bool = False,
    ) -> None:
        super().__init__(name, products)
        check_callable("get_rng_state_tracker", get_rng_state_tracker)
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self.save_original_input = save_original_input
        self._weight_init = STATE.weight_init
        self._weight_cache = WeightCache()
        # By parameter: a weight's init method, or the value that fills a vector.
        self._initial: dict[str, InitMethod | float] = {}

    def note_parallelism(
        self, group: object, sequence_parallel: bool, mode: str | None, ub_name: str | None
    ) -> None:
        """Keeps the arguments that clients read back, although one rank has no use for them."""
        check_choice("parallel_mode", mode, (None, "column", "row"))
        self.tp_group, self.tp_size, self.sequence_parallel = group, 1, sequence_parallel
        self.parallel_mode, self.ub_name = mode, ub_name

    def add_weight(
        self,
        name: str,
        shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
        init_method: InitMethod | None,
    ) -> None:
        weight, spec = torch.empty(shape, dtype=dtype, device=device), self._weight_init.spec
        if spec is not None:
            weight = packed_weights.pack(weight.zero_(), spec)
        setattr(self, name, torch.nn.Parameter(weight))
        self._initial[name] = init_method or _default_init

    def add_vector(
        self,
        name: str,
        size: int | None,
        dtype: torch.dtype,
        device: torch.device,
        value: float = 0,
    ) -> None:
        """Without a size, the attribute is an empty tensor and not part of the state dict."""
        vector = torch.empty(size or 0, dtype=dtype, device=device)
        setattr(self, name, vector if size is None else torch.nn.Parameter(vector))
        self._initial[name] = value

    def initialize(self, device: torch.device) -> None:
        if device.type != "meta":
            self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self, defer_init: bool = False) -> None:
        """Draws the parameters anew. A layer on the meta device first moves to the default one."""
        if defer_init:
            return
        materialize(self)
        self.set_extra_state(extra_state.empty())
        for name, initial in self._initial.items():
            parameter = getattr(self, name, None)
            if parameter is None:
                continue
            if not callable(initial):
                parameter.fill_(initial)
            elif isinstance(parameter, QuantizedTensor):
                values = torch.zeros(
                    parameter.shape, dtype=parameter.dtype, device=parameter.device
                )
                packed_weights.fill(parameter, self._draw(values, initial), self._weight_init)
            else:
                self._draw(parameter, initial)

    def _draw(self, weight: Tensor, init_method: InitMethod) -> Tensor:
        fork: Any = contextlib.nullcontext()
        if self.get_rng_state_tracker is not None:
            names = () if self.rng_tracker_name is None else (self.rng_tracker_name,)
            fork = self.get_rng_state_tracker().fork(*names)
        with fork:
            init_method(weight)
        return weight

    def _packed(self) -> dict[str, QuantizedTensor]:
        parameters: dict[str, Any] = self._parameters
        return {name: p for name, p in parameters.items() if isinstance(p, QuantizedTensor)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """PyTorch would dequantize packed weights, or at best swap out all that they carry."""
        self._weight_cache.clear()
        packed = self._packed()
        for weight in packed.values():
            packed_weights.convert(weight, fn)
        self._parameters.update(dict.fromkeys(packed))
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters.update(packed)  # type: ignore[arg-type]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        assign = rest[0].get("assign_to_params_buffers", False)
        for name, weight in self._packed().items():
            values = state_dict.get(prefix + name)
            if not isinstance(values, Tensor) or values.shape != weight.shape:
                continue
            packed_weights.forget_initial_value(weight)
            if assign and not isinstance(values, QuantizedTensor):
                copies = weight._cast_alike(values.detach())
                state_dict[prefix + name] = weight.from_copies(copies, values.shape, values.dtype)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _cached_copies(
        self, product: int, weight: Tensor, plan: LinearPlan, delayed: Delayed | None, refresh: bool
    ) -> Quantized | None:
        """None where a cache's Python would not run again, or where there is nothing to cast."""
        device = weight.device
        if is_traced(weight) or weight.numel() == 0:
            return None
        if situation.is_capturing(device):
            return None
        entry = None if delayed is None else delayed.next()
        return self._weight_cache.copies_of(product, weight, place(plan, device).w, entry, refresh)

    def dense(
        self,
        product: int,
        weight: Tensor,
        bias: Tensor | None,
        plan: LinearPlan | None,
        is_first_microbatch: bool | None = None,
    ) -> Dense:
        """A weight with its copies, its scales and its gradient's place, under this autocast."""
        scaling = None if STATE.scope.setting.scale_update is None else self._scaling
        packed = isinstance(weight, QuantizedTensor)
        copies = beta = delayed = None
        if scaling is not None and plan is not None:
            if self.save_original_input:
                raise NotImplementedError(
                    "save_original_input=True does not go with DelayedScaling, whose scale has "
                    "moved on by the time of the second cast"
                )
            delayed = scaling.for_forward(product, weight.device)
        if isinstance(weight, QuantizedTensor):
            copies = packed_weights.copies_for(weight, None if plan is None else plan.w)
        elif is_first_microbatch is not None and plan is not None:
            copies = self._cached_copies(product, weight, plan, delayed, is_first_microbatch)
        if self.fuse_wgrad_accumulation:
            beta = 0.0 if is_first_microbatch else 1.0
        keep_input = self.save_original_input
        return Dense(weight, bias, copies, packed, scaling, product, delayed, beta, keep_input)


def bias_or_none(bias: Tensor | None, used: bool) -> Tensor | None:
    """A layer without a bias holds an empty tensor, which a user may replace."""
    return None if bias is None or (not used and bias.numel() == 0) else bias


def bias_to_return(bias: Tensor | None, y: Tensor) -> Tensor:
    return y.new_empty(0) if bias is None else bias.to(y.dtype)
