"""te.GroupedLinear."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_callable, check_count, refuse
from transformer_engine.pytorch.linear.function import WeightArgs, linear
from transformer_engine.pytorch.module import expert_state, extra_state
from transformer_engine.pytorch.module.base import (
    output_dtype,
    plain_input,
    resolve_device,
    resolve_dtype,
)
from transformer_engine.pytorch.module.dense import (
    DenseModule,
    InitMethod,
    bias_or_none,
    bias_to_return,
)


def _checked_splits(m_splits: Sequence[int] | Tensor, experts: int, rows: int) -> list[int]:
    given = m_splits.tolist() if hasattr(m_splits, "tolist") else m_splits
    if not isinstance(given, (list, tuple)):  # PyTorch 2.8 cannot compile a union
        raise TypeError(f"m_splits must be a list of token counts, not {m_splits!r}")
    if len(given) != experts:
        raise ValueError(f"m_splits has {len(given)} entries; expected num_gemms={experts}")
    # An int passes unconverted, since a compiler may be treating it as a symbol.
    splits = [n if type(n) is int and n >= 0 else check_count("m_splits", n) for n in given]
    if sum(splits) != rows:
        raise ValueError(f"m_splits adds up to {sum(splits)} tokens, but inp has {rows} rows")
    return splits


class GroupedLinear(DenseModule):
    """`num_gemms` linear layers, each on its own run of the input's rows.

    The parameters are `weight0`, `bias0`, `weight1` and so on. Each expert gives the bits of a
    `Linear`, whose arguments these are. With `return_bias`, a list of the biases is returned too.
    """

    # Megatron would unpickle the `_extra_state` of a layer that sets either.
    fp8 = fp8_calibration = False

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: object = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: torch.device | str | int | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        self.num_gemms = check_count("num_gemms", num_gemms, 1)
        super().__init__(
            self.num_gemms,
            name,
            fuse_wgrad_accumulation,
            get_rng_state_tracker,
            rng_tracker_name,
            save_original_input,
        )
        self.set_parallelism(tp_group, tp_size, sequence_parallel, parallel_mode, ub_name)
        refuse(
            "GroupedLinear",
            tp_group=(None if self.tp_size == 1 else tp_group, None),
            tp_size=(tp_size, 1),
            ub_overlap_rs=(ub_overlap_rs, False),
            ub_overlap_ag=(ub_overlap_ag, False),
            delay_wgrad_compute=(delay_wgrad_compute, False),
            single_grouped_weight=(single_grouped_weight, False),
            single_grouped_bias=(single_grouped_bias, False),
            use_grouped_tensor=(bool(use_grouped_tensor), False),
        )
        check_callable("init_method", init_method)
        self.set_features(in_features, out_features)
        self.use_bias, self.return_bias = bool(bias), return_bias

        dtype, device = resolve_dtype(params_dtype), resolve_device(device)
        shape = self.out_features, self.in_features
        for index in range(self.num_gemms):
            self.add_weight(f"weight{index}", shape, dtype, device, init_method)
            self.add_vector(f"bias{index}", self.out_features if bias else None, dtype, device)
        self.initialize(device)

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Megatron calls this before it loads a state dict. Scales are made on first use."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Megatron's sharded checkpoints have an `_extra_state` for each expert. Its hook, which
        runs after this, would unpickle and join them, so they are joined here first."""
        key = f"{prefix}_extra_state"
        keys = [key, *(f"{key}{index}" for index in range(1, self.num_gemms))]
        # Megatron's layer knows the ranks over which the experts are spread.
        group = getattr(getattr(self, "_pg_collection", None), "ep", None)
        if all(each in state_dict for each in keys) and (len(keys) > 1 or group is not None):
            parts = [extra_state.decode(state_dict.pop(each), None, each) for each in keys]
            first_expert = 0 if group is None else group.rank() * self.num_gemms
            state_dict[key] = extra_state.encode(expert_state.joined(parts, first_expert))
        elif key in state_dict and not extra_state.is_own(state_dict[key]):
            stored = extra_state.decode(state_dict[key], self.num_gemms, key)
            if stored is not None:
                state_dict[key] = extra_state.encode(expert_state.in_our_order(stored))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, list[Tensor]]:
        """`m_splits` gives each expert's number of rows, which may be 0, and adds up to all rows.

        Reading it from a tensor on a GPU waits for that GPU.
        """
        if out is not None or dgrad_out is not None:
            refuse("GroupedLinear", out=(out, None), dgrad_out=(dgrad_out, None))
        plan, experts = self.current_plan(), range(self.num_gemms)
        weights = [getattr(self, f"weight{index}") for index in experts]
        biases = [bias_or_none(getattr(self, f"bias{index}"), self.use_bias) for index in experts]
        inp = plain_input(inp, (weights[0].shape[1],), "in_features")
        splits = _checked_splits(m_splits, self.num_gemms, inp.shape[:-1].numel())
        dtype = output_dtype(inp, weights[0], plan is not None)
        layers: list[WeightArgs] = []
        for i in experts:
            bias = None if self.return_bias else biases[i]
            opened = layers[0].delayed if layers else None
            layers.append(
                self.weight_args(i, weights[i], bias, plan, is_first_microbatch, opened=opened)
            )
        y = linear(inp, layers, plan, dtype, splits=splits)
        return (y, [bias_to_return(bias, y) for bias in biases]) if self.return_bias else y

    def extra_repr(self) -> str:
        return (
            f"num_gemms={self.num_gemms}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.use_bias}"
        )
