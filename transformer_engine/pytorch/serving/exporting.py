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
    Product,
    check_whole,
    plain_values,
    products_of,
    qualified,
)
from transformer_engine.pytorch.module import converted
from transformer_engine.pytorch.module.dense import DenseModule
from transformer_engine.pytorch.module.shared_scales import amax_of, peer_weights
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
from transformer_engine.pytorch.tensor.storage import check_wide_dtype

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


def _fit_for_servers(model: Module, chosen: list[Product], layout: Layout) -> list[Product]:
    """Leaves out, or refuses, the layers of a Hugging Face model that others would misread."""
    chosen = [product for product in chosen if not is_router(model, product.path)]
    transposed = [product.path for product in chosen if converted.is_conv1d(product.layer)]
    if layout is COMPRESSED_TENSORS and transposed:
        raise NotImplementedError(
            f"{first_of(transposed)} is a Conv1D, and transformers would load random values for "
            "it from a compressed-tensors checkpoint; pass format='modelopt', which te.load reads"
        )
    vision = [p for p in chosen if layout is MODELOPT and any(part in p.path for part in _VISION)]
    if trained := [product.path for product in vision if isinstance(product.layer, DenseModule)]:
        warnings.warn(
            f"{first_of(trained)} is quantized, and vLLM refuses that of a vision model in this "
            "layout; for vLLM, name it in skip or pass format='compressed-tensors'",
            stacklevel=5,
        )
        return chosen
    left_out = {product.name for product in vision}
    return [product for product in chosen if product.name not in left_out]


def _choose(model: Module, skip: Skip | Iterable[Skip] | None, layout: Layout) -> list[Product]:
    """The GEMMs whose weights are quantized."""
    products = products_of(model)
    layers: set[Module] = {p.layer for p in products if isinstance(p.layer, DenseModule)}
    layers = layers or set(map(model.get_submodule, survey(model).converted))
    layers -= skipped_layers({product.layer: [product.path] for product in products}, skip)
    chosen = [p for p in products if p.layer in layers and all(p.matrix().shape)]
    if huggingface.is_pretrained(model):
        chosen = _fit_for_servers(model, chosen, layout)
    if not chosen:
        raise ValueError("model has no linear layer to quantize, or skip names them all")
    if stacked := [n for n, p in model.named_parameters() if p.dim() == 3 and "expert" in n]:
        message = f"stacked experts are no linear layers, and stay unquantized: {first_of(stacked)}"
        warnings.warn(message, stacklevel=4)
    names = {product.name for product in chosen}
    for group in fused_groups(product.name for product in products):
        if names.intersection(group) and not names.issuperset(group):
            warnings.warn(
                f"only some of {', '.join(group)} are quantized; a server that joins them needs "
                "all or none",
                stacklevel=4,
            )
    return chosen


def _check_weight(product: Product, spec: CastSpec, cast_from: torch.dtype) -> None:
    name, weight = qualified(product.path, next(iter(product.parts))), product.matrix()
    check_wide_dtype(f"the dtype of {name}", weight.dtype)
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
    products: list[Product], groups: list[list[str]], cast_from: dict[str, torch.dtype]
) -> dict[str, float]:
    """NVFP4's amax of each weight. The layers of a group get the same."""
    forward = {}
    for product in products:
        weight, peers = product.matrix(), getattr(product.layer, "_scale_peers", ())
        if isinstance(weight, QuantizedTensor):
            amax = amax_of([weight])
        else:
            amax = amax_of([weight, *peer_weights(peers)])
            if cast_from[product.name] != weight.dtype:
                amax = amax.to(cast_from[product.name])
        forward[product.name] = float(amax)
    amaxes = _shared(forward, groups)
    ours = (product.name for product in products if isinstance(product.layer, DenseModule))
    if changed := [name for name in ours if amaxes[name] != forward[name]]:
        warnings.warn(
            f"the weight of {first_of(changed)} is rounded anew, since a server needs one scale "
            "for q, k and v, or gate and up, and the forward pass used one each. Call "
            "te.convert(model) before training, or pass share_scales=False",
            stacklevel=4,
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
    share_scales: bool = True,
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
    check_bool("share_scales", share_scales)
    check_bool("overwrite", overwrite)
    check_count("max_shard_bytes", max_shard_bytes, 1)
    for name, value in (("dtype", dtype), ("cast_from", cast_from)):
        if value is not None:
            check_wide_dtype(name, value)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must have a save_pretrained method, and {tokenizer!r} has none")
    check_whole(model)
    huggingface.check_merged(model)

    with replacing(folder, overwrite) as new:
        layout = LAYOUTS[format]
        products = _choose(model, skip, layout)
        sources = mixed_precision.cast_dtypes(products, cast_from)
        for product in products:
            _check_weight(product, spec, sources[product.name])
        contents = Contents(model, products, sources)
        amaxes: dict[str, float] = {}
        inputs: dict[str, float] = {}
        if spec.format == "nvfp4":
            fused = fused_groups(product.name for product in products) if share_scales else []
            amaxes = _weight_amaxes(products, fused + contents.joined(), sources)
            if calibration is not None:
                inputs = _shared(calibrate(model, products, recipe, calibration), contents.joined())

        packed = contents.quantized_entries(layout, spec, amaxes, inputs)
        write_tensors(new, itertools.chain(contents.plain_entries(dtype), packed), max_shard_bytes)

        quantizes_inputs = spec.format == "mxfp8" or bool(inputs)
        scheme = configs.Scheme(spec.format, quantizes_inputs, contents.ignored())
        layers = [product.layer for product in products]
        config = huggingface.config_of(model, dtype or products[0].matrix().dtype, layers)
        for name, content in configs.describe(layout, scheme, config).items():
            write_json(new / name, content)
        huggingface.save_generation_config(model, new)
        if tokenizer is not None:
            tokenizer.save_pretrained(new)
    return folder
