"""A packed weight while an adapter is merged into it.

An adapter is mostly smaller than a step of the packed format, so rounding their sum to nearest
gives back the old weight. The sum is therefore held in high precision. Its layer remembers the old
spec and amax for te.export, and refuses a recipe that would round the adapter away.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module, Parameter

from transformer_engine.common.plan import plan_for
from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch.module import packed_weights
from transformer_engine.pytorch.runtime.state import STATE
from transformer_engine.pytorch.tensor.stack import stacked_copy


def merged_spec(layer: Module, name: str) -> CastSpec | None:
    """The spec that `unpack` took a weight out of, unless the weight is being trained."""
    fields = getattr(layer, "_merged_specs", {}).get(name)
    return None if fields is None or getattr(layer, name).requires_grad else CastSpec(**fields)


def packed_amaxes(layer: Module, name: str) -> list[float]:
    """The amax of each matrix of an NVFP4 weight before `unpack`, which may exceed its values'."""
    amaxes: list[float] = vars(layer)["_merged_amaxes"][name]
    return amaxes


def _refuse_old_format(layer: Any, inputs: object) -> None:
    plan, bound = STATE.plan(), vars(layer).get("_bound_recipe")
    if bound is not None and STATE.scope.setting.recipe is None:
        plan = plan_for(bound)
    for name in layer._merged_specs:
        spec = merged_spec(layer, name)
        if plan is not None and spec is not None and spec.format == plan.w.format:
            raise ValueError(
                f"an adapter is merged into the {name} of this {type(layer).__name__}, and the "
                f"recipe's cast to {spec.format} would round it away; run the model under "
                "te.autocast(enabled=False), or pack it again with te.export and te.load"
            )


def _is_conv1d(layer: Module) -> bool:
    """A converted Conv1D holds a packed weight as [N, K], and any other as [K, N]."""
    return "_holds_matrix" in vars(layer) and not isinstance(layer, torch.nn.Linear)


def unpack(layer: Module, name: str) -> Any:
    """Replaces a packed weight by its values, and returns it."""
    packed, attributes = getattr(layer, name), vars(layer)
    values = packed.detach().dequantize()
    values = (values.t() if _is_conv1d(layer) else values).contiguous()
    setattr(layer, name, Parameter(values, packed.requires_grad))
    if _is_conv1d(layer):
        attributes["_holds_matrix"] = False
    if "_merged_specs" not in attributes:
        attributes["_merged_hook"] = layer.register_forward_pre_hook(_refuse_old_format)
    attributes.setdefault("_merged_specs", {})[name] = packed._spec._asdict()
    if packed._spec.format == "nvfp4" and not packed.is_meta:
        copy = stacked_copy(packed) if packed.dim() == 3 else packed.copies().row
        amaxes = copy.amax.view(packed.shape[:-2].numel(), -1).amax(1)  # type: ignore[union-attr]
        attributes.setdefault("_merged_amaxes", {})[name] = amaxes.tolist()
    return packed


def repack(layer: Module, name: str, packed: Any) -> None:
    """Undoes `unpack`. The weight follows its layer to the device and dtype that it has now."""
    values, attributes = getattr(layer, name), vars(layer)
    packed_weights.convert(packed, lambda tensor: tensor.to(values.device, values.dtype))
    setattr(layer, name, packed)
    if _is_conv1d(layer):
        attributes["_holds_matrix"] = True
    del attributes["_merged_specs"][name]
    if not attributes["_merged_specs"]:
        del attributes["_merged_specs"]
        attributes.pop("_merged_amaxes", None)
        attributes.pop("_merged_hook").remove()
