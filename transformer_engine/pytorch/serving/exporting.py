"""te.export."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from transformer_engine.common.arguments import check_bool, check_choice, check_count, first_of
from transformer_engine.common.plan import plan_for
from transformer_engine.common.recipe import Recipe
from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch.models.conversion import Skip, check_model, skipped_layers, survey
from transformer_engine.pytorch.models.layer_names import fused_groups, is_router
from transformer_engine.pytorch.models.weight_gemms import (
    WeightGemm,
    check_whole,
    gemms_of,
    plain_values,
    qualified,
)
from transformer_engine.pytorch.module import converted
from transformer_engine.pytorch.module.dense import DenseModule
from transformer_engine.pytorch.module.shared_scales import amax_of
from transformer_engine.pytorch.quantization import get_default_fp8_recipe
from transformer_engine.pytorch.serving import configs, huggingface, mixed_precision
from transformer_engine.pytorch.serving.calibration import Calibration, calibrate, check_calibration
from transformer_engine.pytorch.serving.contents import Contents
from transformer_engine.pytorch.serving.files import write_json, write_tensors
from transformer_engine.pytorch.serving.folders import as_folder, replacing
from transformer_engine.pytorch.serving.layouts import (
    COMPRESSED_TENSORS,
    FORMATS,
    LAYOUTS,
    MODELOPT,
    Layout,
)
from transformer_engine.pytorch.serving.slots import unwrapped
from transformer_engine.pytorch.tensor import QuantizedTensor
from transformer_engine.pytorch.tensor.storage import check_high_precision

# In the ModelOpt layout, vLLM builds no quantized layer whose name holds one of these.
_VISION = ("vision_tower", "vision_model", "visual")


def _weight_spec(recipe: Recipe) -> CastSpec:
    spec = plan_for(recipe).w
    if spec.format not in FORMATS:
        raise ValueError(
            f"recipe is a {type(recipe).__name__}; checkpoints hold NVFP4BlockScaling or "
            "MXFP8BlockScaling"
        )
    return spec


def _choose(model: Module, skip: Skip | Iterable[Skip] | None) -> list[WeightGemm]:
    """Returns the GEMMs of our layers, or without any those that `convert` would take."""
    gemms = gemms_of(model)
    layers: set[Module] = {g.layer for g in gemms if isinstance(g.layer, DenseModule)}
    layers = layers or set(map(model.get_submodule, survey(model).converted))
    layers -= skipped_layers({gemm.layer: [gemm.path] for gemm in gemms}, skip)
    return [g for g in gemms if g.layer in layers and all(g.matrix().shape)]


def _is_served_quantized(model: Module, gemm: WeightGemm, layout: Layout) -> bool:
    """False for the layers of a Hugging Face model that vLLM always builds in high precision."""
    is_vision = layout is MODELOPT and any(part in gemm.path for part in _VISION)
    return not (huggingface.is_pretrained(model) and (is_vision or is_router(model, gemm.path)))


def _check_choice(model: Module, chosen: list[WeightGemm], layout: Layout) -> None:
    """Raises or warns if readers could not use a checkpoint in which `chosen` are quantized."""
    if not chosen:
        raise ValueError("model has no linear layer to quantize, or skip names them all")
    transposed = [gemm.path for gemm in chosen if converted.is_conv1d(gemm.layer)]
    if transposed and layout is COMPRESSED_TENSORS and huggingface.is_pretrained(model):
        raise NotImplementedError(
            f"{first_of(transposed)} is a Conv1D, and transformers would load random values for "
            "it from a compressed-tensors checkpoint; pass format='modelopt', which te.load reads"
        )
    if stacked := [n for n, p in model.named_parameters() if p.dim() == 3 and "expert" in n]:
        message = f"stacked experts are no linear layers, and stay unquantized: {first_of(stacked)}"
        warnings.warn(message, stacklevel=4)
    names = {gemm.name for gemm in chosen}
    for group in fused_groups(gemm.name for gemm in gemms_of(model)):
        if names.intersection(group) and not names.issuperset(group):
            warnings.warn(
                f"only some of {', '.join(group)} are quantized; a server that joins them needs "
                "all or none",
                stacklevel=4,
            )


def _check_weight(gemm: WeightGemm, spec: CastSpec, cast_from: torch.dtype) -> None:
    name, weight = qualified(gemm.path, next(iter(gemm.parts))), gemm.matrix()
    check_high_precision(f"the dtype of {name}", weight.dtype)
    FORMATS[spec.format].shapes(name, *weight.shape)
    if isinstance(weight, QuantizedTensor):
        held = weight._spec
        if (held.format, held.element) != (spec.format, spec.element):
            raise ValueError(
                f"{name} is held in {held.format}, but recipe casts weights to {spec.format}; "
                "give the recipe that the model was built or loaded with"
            )
    amax = amax_of([plain_values(weight)])
    if not amax.isfinite():
        raise ValueError(f"{name} holds NaN or infinity")
    if not amax.to(cast_from).isfinite():
        raise ValueError(f"{name} holds values beyond the range of cast_from={cast_from}")


def _shared(amaxes: dict[str, float], groups: list[list[str]]) -> dict[str, float]:
    """Gives each group's members the largest amax among them."""
    shared = dict(amaxes)
    for group in groups:
        shared |= dict.fromkeys(group, max(shared[name] for name in group))
    return shared


def _weight_amaxes(
    gemms: list[WeightGemm], contents: Contents, share_scales: bool | None
) -> dict[str, float]:
    """Returns NVFP4's amax of each weight. Layers that are joined get the same."""
    trained = {gemm.name: contents.trained_amax(gemm) for gemm in gemms}
    fused = [] if share_scales is False else fused_groups(trained)
    amaxes = _shared(trained, fused + contents.joined())
    ours = (gemm.name for gemm in gemms if isinstance(gemm.layer, DenseModule))
    if not share_scales and (changed := [name for name in ours if amaxes[name] != trained[name]]):
        raise ValueError(
            f"{first_of(changed)} was trained with an NVFP4 scale of its own, but is served or "
            "stored with one for q, k and v, or gate and up. Call te.convert(model) before "
            "training. Or pass share_scales=True, which rounds such weights anew, or False, which "
            "keeps them for te.load wherever they are stored apart"
        )
    return amaxes


@torch.no_grad()
def export(
    model: Module,
    folder: str | os.PathLike[str],
    recipe: Recipe | None = None,
    format: str = "compressed-tensors",
    *,
    calibration: Calibration | None = None,
    skip: Skip | Iterable[Skip] | None = None,
    share_scales: bool | None = None,
    dtype: torch.dtype | None = None,
    cast_from: torch.dtype | None = None,
    tokenizer: Any = None,
    max_shard_bytes: int = 5_000_000_000,
    overwrite: bool = False,
) -> Path:
    """Writes a checkpoint whose weights are those that the model multiplies under `recipe`.

    All layers of ours are quantized. In a model that has none, those that `convert` would take
    are. The model is left as it was, and so is the folder if this raises.

    Args:
        recipe: an NVFP4BlockScaling or MXFP8BlockScaling; autocast's default if None.
        format: "compressed-tensors" or "modelopt".
        calibration: batches, or a function that runs the model. They give NVFP4 its input scales,
            without which a server quantizes only the weights. MXFP8 has no use for them.
        skip: layers to store in high precision, as in `convert`.
        share_scales: give q, k and v, and gate and up, one NVFP4 scale even if training did not.
            If None, a model that was trained with a scale for each is refused.
        dtype: of the parameters that are not quantized; their own if None. What transformers keeps
            in FP32 is not narrowed.
        cast_from: the dtype in which training handed the weights to their layers. If None, that
            in which FSDP2 gathers the same layers in this process, or else the weights' own.
        tokenizer: is saved too, by its `save_pretrained`.
        max_shard_bytes: the most that one file holds, unless one weight is larger.
        overwrite: replace the checkpoint in a folder that is not empty. Its other files stay.
    """
    check_model(model)
    model, folder = unwrapped(model), as_folder(folder)
    recipe = get_default_fp8_recipe() if recipe is None else recipe
    spec = _weight_spec(recipe)
    check_choice("format", format, tuple(LAYOUTS))
    check_calibration(calibration)
    if share_scales is not None:
        check_bool("share_scales", share_scales)
    check_bool("overwrite", overwrite)
    check_count("max_shard_bytes", max_shard_bytes, 1)
    for name, value in (("dtype", dtype), ("cast_from", cast_from)):
        if value is not None:
            check_high_precision(name, value)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must have a save_pretrained method, and {tokenizer!r} has none")
    check_whole(model)
    huggingface.check_merged(model)

    with replacing(folder, overwrite) as new:
        layout = LAYOUTS[format]
        chosen = _choose(model, skip)
        gemms = [gemm for gemm in chosen if _is_served_quantized(model, gemm, layout)]
        _check_choice(model, gemms, layout)
        sources = mixed_precision.cast_dtypes(chosen, cast_from)
        for gemm in gemms:
            _check_weight(gemm, spec, sources[gemm.name])
        contents = Contents(model, gemms, spec, sources)
        amaxes: dict[str, float] = {}
        inputs: dict[str, float] = {}
        if spec.format == "nvfp4":
            amaxes = _weight_amaxes(gemms, contents, share_scales)
            if calibration is not None:
                inputs = calibrate(model, gemms, recipe, calibration)
                inputs = _shared(inputs, fused_groups(inputs) + contents.joined())

        # Ours that are stored in high precision still get the values that training multiplied.
        rounded = [gemm for gemm in chosen if isinstance(gemm.layer, DenseModule)]
        plain = contents.plain_entries(dtype, rounded)
        quantized = contents.quantized_entries(layout, amaxes, inputs)
        write_tensors(new, itertools.chain(plain, quantized), max_shard_bytes)

        quantizes_inputs = spec.format == "mxfp8" or bool(inputs)
        scheme = configs.Scheme(spec.format, quantizes_inputs, contents.ignored())
        layers = [gemm.layer for gemm in gemms]
        config = huggingface.config_of(model, dtype or gemms[0].matrix().dtype, layers)
        for name, content in configs.describe(layout, scheme, config).items():
            write_json(new / name, content)
        huggingface.save_generation_config(model, new)
        if tokenizer is not None:
            tokenizer.save_pretrained(new)
    return folder
