"""FusedAdam: PyTorch's fused Adam kernel, run in FP32 for parameters of any precision."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from transformer_engine.common.arguments import check_bool, check_choice, check_number, refuse
from transformer_engine.pytorch.optimizers import masters, missed_steps
from transformer_engine.pytorch.optimizers.changes import ChangeDetector
from transformer_engine.pytorch.optimizers.missed_steps import Count, MissedSteps
from transformer_engine.pytorch.quantization import default_device
from transformer_engine.pytorch.runtime import torch_private
from transformer_engine.pytorch.tensor import QuantizedTensor
from transformer_engine.pytorch.tensor.storage import check_high_precision

_MASTER = "master_param"
_MOMENTS = ("exp_avg", "exp_avg_sq")
_BATCH_ELEMENTS = 2**25  # FP32 copies exist for this many values at a time, or one parameter's
_NO_BIAS_CORRECTION = 2**62  # a step count at which the kernel's 1 - beta^step is 1


def _batches(params: list[Tensor]) -> Iterator[list[Tensor]]:
    by_device = defaultdict(list)
    for param in params:
        by_device[param.device].append(param)
    for neighbours in by_device.values():
        batch: list[Tensor] = []
        size = 0
        for param in neighbours:
            if batch and size + param.numel() > _BATCH_ELEMENTS:
                yield batch
                batch, size = [], 0
            batch.append(param)
            size += param.numel()
        yield batch


def _refuse_options(group: dict[str, Any]) -> None:
    """Refuses the options of PyTorch's Adam that we lack, in a group or a loaded state."""
    refuse(
        "FusedAdam", **{name: (group.get(name, False), False) for name in ("amsgrad", "maximize")}
    )


def _check_group(group: dict[str, Any]) -> None:
    _refuse_options(group)
    for name in ("lr", "eps", "weight_decay"):
        check_number(name, group[name], 0)
    betas = group["betas"]
    if len(betas) != 2 or not all(0 <= check_number("betas", beta) < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers, at least 0 and below 1, not {betas!r}")
    for param in group["params"]:
        check_high_precision("the dtype of a tensor in params", param.dtype)


def _kernel_steps(counts: list[int] | Tensor, device: torch.device) -> list[Tensor]:
    """The kernel takes an FP32 scalar for each parameter. Equal counts share one."""
    if isinstance(counts, Tensor):
        return list(counts.to(device, torch.float32).unbind())
    scalars = {n: torch.full((), n, dtype=torch.float32, device=device) for n in set(counts)}
    return [scalars[count] for count in counts]


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class FusedAdam(torch.optim.Optimizer):
    """Adam or AdamW. The state's precision does not depend on the parameters'.

    Args:
        adam_w_mode: decay the weights directly (AdamW), not through the gradient.
        capturable: keep each group's `lr` and `step` in tensors on its device, for CUDA graphs.
        master_weights: update an FP32 copy of each 16-bit parameter, and round that into the
            parameter. A quantized parameter always has such a copy.
        exp_avg_dtype, exp_avg_sq_dtype: float32, or bfloat16, which is rounded stochastically.
        use_decoupled_grad: read `param.decoupled_grad`, of any float type, not `param.grad`.
        store_param_remainders: of a BF16 parameter's master, keep only the 16 bits that it lacks.
        set_grad_none: the default of `zero_grad`'s argument.

    `group["step"]` counts the optimizer's steps. The bias correction of a parameter counts only
    those in which it had a gradient.
    """

    _step_supports_amp_scaling = True  # else GradScaler refuses FP16 gradients

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        refuse(
            "FusedAdam",
            amsgrad=(amsgrad, False),
            master_weight_dtype=(master_weight_dtype, torch.float32),
        )
        self.moment_dtypes = dict(zip(_MOMENTS, (exp_avg_dtype, exp_avg_sq_dtype), strict=True))
        for name, dtype in self.moment_dtypes.items():
            if dtype != torch.bfloat16:  # narrower ranges would need a scale per tensor
                refuse("FusedAdam", **{f"{name}_dtype": (dtype, torch.float32)})
        check_bool("master_weights", master_weights)
        self.adam_w_mode, self.capturable = adam_w_mode, capturable
        self.master_weights, self.store_param_remainders = master_weights, store_param_remainders
        self.use_decoupled_grad, self.set_grad_none = use_decoupled_grad, set_grad_none
        self._missed = MissedSteps()
        self._changes = ChangeDetector()
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"bias_correction": bias_correction})

    def __getstate__(self) -> dict[str, Any]:
        names = (
            *("moment_dtypes", "adam_w_mode", "capturable", "master_weights"),
            *("store_param_remainders", "use_decoupled_grad", "set_grad_none", "_missed"),
        )
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too."""
        missed = getattr(self, "_missed", None) or MissedSteps()
        changes = getattr(self, "_changes", None) or ChangeDetector()
        changes.forget_updates()
        super().__setstate__({"_missed": missed, "_changes": changes} | state)
        self._place_counters(self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self.param_groups.pop()
        _check_group(param_group)
        param_group.setdefault("step", 0)
        self.param_groups.append(param_group)
        self._place_counters([g for g in self.param_groups if g is param_group or not g["params"]])

    def _place_counters(self, groups: list[dict[str, Any]]) -> None:
        """An empty group has the device of the others, and their count if it has none."""
        devices = [group["params"][0].device for group in self.param_groups if group["params"]]
        for group in groups:
            if "step" not in group:
                group["step"] = max(int(other.get("step", 0)) for other in self.param_groups)
            if not self.capturable:
                group["step"] = int(group["step"])
                continue
            own = [param.device for param in group["params"][:1]]
            device = (own or devices or [default_device()])[0]
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=device)
            group["step"] = torch.as_tensor(group["step"], dtype=torch.int32, device=device)

    def _state_dtypes(self, param: Tensor) -> dict[str, torch.dtype]:
        if isinstance(param, QuantizedTensor):
            return self.moment_dtypes | {_MASTER: torch.float32}
        if not self.master_weights:
            return self.moment_dtypes
        in_halves = self.store_param_remainders and param.dtype == torch.bfloat16
        return self.moment_dtypes | {_MASTER: torch.int16 if in_halves else torch.float32}

    @staticmethod
    def _is_own_master(param: Tensor) -> bool:
        return param.dtype == torch.float32 and not isinstance(param, QuantizedTensor)

    def _whole_masters(self, params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        """The FP32 masters that are apart from their parameters. Remainders are not."""
        found = ((p, self.state[p].get(_MASTER)) for p in params if not self._is_own_master(p))
        return {p: kept for p, kept in found if kept is not None and kept.dtype == torch.float32}

    @torch.no_grad()
    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Makes whatever state `param` lacks, as its first step would."""
        if store_param_remainders and not self.store_param_remainders:
            raise ValueError("store_param_remainders must be given to the constructor as well")
        groups = (group for group in self.param_groups if id(param) in map(id, group["params"]))
        self._initialize(param, {} if "exp_avg" in self.state[param] else next(groups, {}))

    def _initialize(self, param: Tensor, group: dict[str, Any]) -> None:
        state = self.state[param]
        for name, dtype in self._state_dtypes(param).items():
            if name in state:
                continue
            if _is_capturing():
                raise RuntimeError(
                    "a CUDA graph would reset FusedAdam's state at each replay; take one step, or "
                    "call initialize_state for each parameter, before capturing"
                )
            if name == "exp_avg":
                self._missed.set(group, param, group.get("step", 0))
            if name != _MASTER or dtype == torch.int16:
                layout = torch.contiguous_format
                state[name] = torch.zeros_like(param, dtype=dtype, memory_format=layout)
            elif self._is_own_master(param):
                state[name] = param.detach()  # clients expect the key
            else:
                state[name] = masters.first_master(param)

    def _stored(self, param: Tensor, name: str) -> Tensor:
        """The tensor that holds the values of a moment or of the master, or its remainders."""
        if name == _MASTER and (self._is_own_master(param) or name not in self.state[param]):
            return param
        stored: Tensor = self.state[param][name]
        return stored

    def _read(self, params: list[Tensor], name: str) -> list[Tensor]:
        stored = [self._stored(param, name) for param in params]
        joined = [
            masters.join_remainder(param, tensor) if tensor.dtype == torch.int16 else tensor
            for param, tensor in zip(params, stored, strict=True)
        ]
        return masters.as_fp32(joined)

    def _write(self, params: list[Tensor], name: str, values: list[Tensor]) -> None:
        """Stores FP32 values. Those of a master go to its parameter too."""
        targets, sources = [], []
        for param, value in zip(params, values, strict=True):
            stored = self._stored(param, name)
            if stored.dtype == torch.int16:
                masters.split_remainder(value, param, stored)
                continue
            holders = [stored, param] if name == _MASTER and stored is not param else [stored]
            targets += holders
            sources += [value] * len(holders)
        masters.write(targets, sources)

    @torch.no_grad()
    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        """exp_avg, exp_avg_sq or master_param in FP32, however it is stored."""
        check_choice("state_name", state_name, self._state_dtypes(param))
        self.initialize_state(param)
        return self._read([param], state_name)[0].detach()

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """The inverse of `get_unscaled_state`. A new master also updates its parameter."""
        check_choice("state_name", state_name, self._state_dtypes(param))
        if unscaled_state.shape != param.shape or not unscaled_state.is_floating_point():
            raise ValueError(
                f"unscaled_state is {unscaled_state.dtype} {list(unscaled_state.shape)}; expected "
                f"floats of shape {list(param.shape)}"
            )
        if state_name in _MOMENTS and "exp_avg" not in self.state[param]:
            self._initialize(param, {})  # moments from elsewhere have the group's count
        self.initialize_state(param)
        self._write([param], state_name, [unscaled_state.to(param.device, torch.float32)])

    def _gradient(self, param: Tensor) -> Any:
        return getattr(param, "decoupled_grad", None) if self.use_decoupled_grad else param.grad

    def _with_gradients(self, group: dict[str, Any]) -> list[Tensor]:
        """The parameters to update, with their state. The kernel trusts their sizes."""
        params = [param for param in group["params"] if self._gradient(param) is not None]
        for param in params:
            state = self.state[param]
            if not self._state_dtypes(param).keys() <= state.keys():
                self._initialize(param, group)
            form = (torch.strided, param.shape, param.device)
            for name, tensor in (("a gradient", self._gradient(param)), *state.items()):
                if name != "step" and (tensor.layout, tensor.shape, tensor.device) != form:
                    raise ValueError(
                        f"{name} is {tensor.layout} {list(tensor.shape)} on {tensor.device}; "
                        f"its parameter is a dense {list(param.shape)} on {param.device}"
                    )
        return params

    def _update(
        self, group: dict[str, Any], params: list[Tensor], scaler: dict[str, Tensor]
    ) -> None:
        device = params[0].device
        counts = self._missed.counts(group, params)
        steps = counts if group["bias_correction"] else [_NO_BIAS_CORRECTION] * len(params)
        lr = group["lr"]
        values = {name: self._read(params, name) for name in (_MASTER, *_MOMENTS)}
        kernel = torch_private.fused_adamw if self.adam_w_mode else torch_private.fused_adam
        kernel(
            values[_MASTER],
            masters.as_fp32([self._gradient(param) for param in params]),
            values["exp_avg"],
            values["exp_avg_sq"],
            [],
            _kernel_steps(steps, device),
            lr=lr.to(device, torch.float32) if isinstance(lr, Tensor) else lr,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
            **{name: tensor.to(device) for name, tensor in scaler.items()},
        )
        for name, tensors in values.items():
            if self.moment_dtypes.get(name) != torch.bfloat16:
                self._write(params, name, tensors)
                continue
            own_counts: Iterable[Count] = (
                counts.to(device).unbind() if isinstance(counts, Tensor) else counts
            )
            for param, value, count in zip(params, tensors, own_counts, strict=True):
                stored = self.state[param][name]
                if stored.dtype == torch.bfloat16:
                    masters.round_stochastically(value, stored, count)
                else:  # a client made it
                    masters.write([stored], [value])
        torch.autograd.graph.increment_version(params)  # which the kernel does not

    def _count_step(
        self, group: dict[str, Any], updated: list[Tensor], overflow: Tensor | None
    ) -> None:
        taken: Count = 1
        if overflow is not None and self.capturable:
            taken = 1 - overflow.to(group["step"])
        group["step"] += taken
        if len(updated) < len(group["params"]):
            idle = [p for p in group["params"] if self._gradient(p) is None and self.state.get(p)]
            self._missed.add(group, idle, taken)

    def _scaler_inputs(self) -> dict[str, Tensor]:
        """What GradScaler attaches for the length of a step, under the kernel's names."""
        found_inf, grad_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if found_inf is not None and self.use_decoupled_grad:
            raise NotImplementedError("GradScaler does not see the gradients of use_decoupled_grad")
        inputs = {} if grad_scale is None else {"grad_scale": grad_scale}
        if isinstance(found_inf, Tensor):
            inputs["found_inf"] = found_inf.clamp(max=1).reshape(())  # a sum over devices
        return inputs

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if not self.capturable and _is_capturing():
            raise RuntimeError("FusedAdam needs capturable=True to be part of a CUDA graph")
        scaler = self._scaler_inputs()
        overflow = scaler.get("found_inf")
        if overflow is not None and not self.capturable and overflow.item():
            return loss
        if unplaced := [group for group in self.param_groups if "step" not in group]:
            self._place_counters(unplaced)  # Megatron fills and replaces groups
        work = [(group, self._with_gradients(group)) for group in self.param_groups]
        mastered = self._whole_masters(param for _, params in work for param in params)
        self._changes.adopt(mastered, _is_capturing())
        for group, params in work:
            self._count_step(group, params, overflow)
            for batch in _batches(params):
                self._update(group, batch, scaler)
        self._changes.note_update(mastered)
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if set_to_none is None:
            set_to_none = self.set_grad_none is not False
        super().zero_grad(set_to_none)
        if not self.use_decoupled_grad:
            return
        for group in self.param_groups:
            for param in group["params"]:
                if set_to_none:
                    param.decoupled_grad = None
                elif self._gradient(param) is not None:
                    param.decoupled_grad.zero_()

    def _loaded_state(self, param: Tensor, saved: dict[str, Any]) -> dict[str, Tensor]:
        dtypes, state = self._state_dtypes(param), {}
        for name, value in saved.items():
            if name == "step" or (name == _MASTER and self._is_own_master(param)):
                continue
            if name not in dtypes or dtypes[name].is_floating_point != value.is_floating_point():
                raise ValueError(
                    f"state_dict holds {name} in {value.dtype}, which this optimizer does not "
                    "keep; use the master_weights and store_param_remainders that it was saved with"
                )
            if value.shape != param.shape:
                raise ValueError(
                    f"state_dict holds {name} of shape {list(value.shape)} for a parameter of "
                    f"shape {list(param.shape)}"
                )
            state[name] = value.to(param.device, dtypes[name], copy=True).contiguous()
        return state

    def _alias_own_masters(self) -> None:
        for param, state in self.state.items():
            if state and self.master_weights and self._is_own_master(param):
                state[_MASTER] = param.detach()

    @torch.no_grad()
    def _move_into(self, state: dict[Tensor, Any], groups: list[dict[str, Any]]) -> None:
        """Puts what was loaded into the tensors from before, which a CUDA graph may update."""
        filled: set[Tensor] = set()  # groups may have shared one `lr`
        for old_group, group in zip(groups, self.param_groups, strict=True):
            pairs: list[tuple[Any, Any, Iterable[str]]] = [(old_group, group, ("lr", "step"))]
            for param in filter(state.get, group["params"]):
                self._initialize(param, group)
                pairs.append((state[param], self.state[param], self._state_dtypes(param)))
            for old, new, names in pairs:
                for name in names:
                    held = old.get(name)
                    fits = isinstance(held, Tensor) and held.dtype == new[name].dtype
                    if fits and held.device == new[name].device and held not in filled:
                        new[name] = held.copy_(new[name])
                        filled.add(held)

    def state_dict(self) -> dict[str, Any]:
        self._alias_own_masters()  # copying or moving a parameter parts it from its alias

        def add_missed_steps(_: object, saved: dict[str, Any]) -> None:
            for own, group in zip(self.param_groups, saved["param_groups"], strict=True):
                group["bias_correction"] = self._missed.encode(own)

        with self.register_state_dict_post_hook(add_missed_steps, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of torch.optim.Adam and AdamW."""
        states: dict[Tensor, dict[str, Tensor]] = {}
        missed: dict[Tensor, int] = {}
        old_state, old_groups = self.state, self.param_groups

        # PyTorch would round the state to each parameter's dtype, so it is passed around that.
        def take_out(_: object, given: dict[str, Any]) -> dict[str, Any]:
            groups = [self.defaults | group for group in given["param_groups"]]
            for own, group in zip(self.param_groups, groups, strict=False):
                _refuse_options(group)
                saved = [given["state"].get(key, {}) for key in group["params"]]
                if not saved:
                    continue
                group.setdefault("step", max(int(state.get("step", 0)) for state in saved))
                group["bias_correction"], counts = missed_steps.decode(group, saved)
                for param, state, count in zip(own["params"], saved, counts, strict=False):
                    if state:
                        states[param], missed[param] = self._loaded_state(param, state), count
            return {"state": {}, "param_groups": groups}

        def put_back(_: object) -> None:
            self.state.update(states)
            for group in self.param_groups:
                for param in group["params"]:
                    self._missed.set(group, param, missed.get(param, 0))
            if self.capturable:
                self._move_into(old_state, old_groups)
            self._alias_own_masters()

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)
