"""The amaxes behind the tensor scales of an export, which layers that are joined share."""

from __future__ import annotations

from torch.nn import Module

from transformer_engine.common.arguments import first_of
from transformer_engine.common.recipe import DelayedScaling, Recipe
from transformer_engine.common.spec import NVFP4_RANGE
from transformer_engine.pytorch.models.fusion.blocks import fusion_of
from transformer_engine.pytorch.models.layer_names import fused_groups
from transformer_engine.pytorch.module.shared_scales import amax_of
from transformer_engine.pytorch.serving.casts import Cast
from transformer_engine.pytorch.serving.contents import Contents
from transformer_engine.pytorch.serving.weights import (
    is_ours,
    merged_spec,
    own_spec,
)


def shared(amaxes: dict[str, float], groups: list[list[str]]) -> dict[str, float]:
    """Gives each group's members the largest amax among them."""
    raised = dict(amaxes)
    for group in (group for group in groups if group[0] in amaxes):
        raised |= dict.fromkeys(group, max(raised[name] for name in group))
    return raised


def _with_one_scale(
    amaxes: dict[str, float], groups: list[list[str]], casts: dict[str, Cast]
) -> dict[str, float]:
    """`shared`, for amaxes that may stand for different ranges. The factors are 1 or 1.75."""
    factors = {name: NVFP4_RANGE / casts[name].nvfp4_range for name in amaxes}
    served = shared({name: amax * factors[name] for name, amax in amaxes.items()}, groups)
    return {name: amax / factors[name] for name, amax in served.items()}


def nvfp4_amaxes(contents: Contents, share_scales: bool | None) -> dict[str, float]:
    """Returns NVFP4's amax of each GEMM's weight. Layers that are joined get the same."""
    found = ((cast.weight.name, cast.trained_amax()) for cast in contents.casts)
    trained = {name: amax for name, amax in found if amax is not None}
    fused = [] if share_scales is False else fused_groups(trained)
    groups, casts = fused + contents.joined(), {cast.weight.name: cast for cast in contents.casts}
    amaxes = _with_one_scale(trained, groups, casts)
    for name, amax in amaxes.items():  # a searched cast rounds up what it takes from a peer
        if amax != trained[name]:
            amaxes[name] = casts[name].stored_amax(amax)
    amaxes = _with_one_scale(amaxes, groups, casts)
    weights = [cast.weight for cast in contents.casts if not cast.is_accurate]
    is_merged = any(map(merged_spec, weights))  # which moves the amax of a packed layer's peers
    ours = (weight.name for weight in weights if is_ours(weight) and not is_merged)
    changed = [name for name in ours if amaxes.get(name) != trained.get(name)]
    if changed and not share_scales:
        raise ValueError(
            f"{first_of(changed)} was trained with an NVFP4 scale of its own, but is served or "
            "stored with one for q, k and v, or gate and up. Call te.convert(model) before "
            "training. Or pass share_scales=True, which rounds such weights anew, or False, which "
            "keeps them for te.load wherever they are stored apart"
        )
    return amaxes


def fp8_amaxes(model: Module, casts: list[Cast], recipe: Recipe | None) -> dict[str, float]:
    """Returns the amax of each per-tensor FP8 weight that a fused block casts joined to others."""
    if isinstance(recipe, DelayedScaling):  # under which no layers are joined
        return {}
    plain = {
        cast.weight.name: cast
        for cast in casts
        if cast.spec.format == "fp8" and is_ours(cast.weight) and own_spec(cast.weight) is None
    }
    amaxes: dict[str, float] = {}
    for group in fused_groups(plain):
        if fusion_of(model.get_submodule(group[0].rpartition(".")[0])) is not None:
            amax = amax_of([plain[name].weight.matrix() for name in group])
            amaxes |= dict.fromkeys(group, float(amax.to(plain[group[0]].dtype)))
    return amaxes
