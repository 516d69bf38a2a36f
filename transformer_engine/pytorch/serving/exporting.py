"""te.export."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from transformer_engine.common.arguments import check_bool, check_choice, check_count, first_of
from transformer_engine.common.plan import plan_for
from transformer_engine.common.recipe import Recipe
from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch import kernels
from transformer_engine.pytorch.conversion import Skip, check_model, skipped_layers, survey
from transformer_engine.pytorch.kernels.casts import quantize_with_amax
from transformer_engine.pytorch.module.dense import DenseModule
from transformer_engine.pytorch.module.shared_scales import amax_of, fused_groups, peer_weights
from transformer_engine.pytorch.quantization import get_default_fp8_recipe
from transformer_engine.pytorch.serving import configs, huggingface
from transformer_engine.pytorch.serving.calibration import Calibration, calibrate, check_calibration
from transformer_engine.pytorch.serving.files import Entry, Note, write_json, write_tensors
from transformer_engine.pytorch.serving.folders import as_folder, replacing
from transformer_engine.pytorch.serving.layouts import FORMATS, LAYOUTS, Layout, to_stored
from transformer_engine.pytorch.serving.slots import plain_slots, unwrapped
from transformer_engine.pytorch.tensor import QuantizedTensor
from transformer_engine.pytorch.tensor.storage import check_wide_dtype
from transformer_engine.pytorch.weight_products import (
    Product,
    check_whole,
    plain_values,
    products_of,
    qualified,
)


def _weight_spec(recipe: Recipe) -> CastSpec:
    spec = plan_for(recipe).w
    if spec.format not in FORMATS:
        raise ValueError(
            f"recipe is a {type(recipe).__name__}; checkpoints hold NVFP4BlockScaling or "
            "MXFP8BlockScaling"
        )
    return spec


def _choose(
    model: Module, skip: Skip | Iterable[Skip] | None
) -> tuple[list[Product], list[Product]]:
    """The products to quantize, and the others."""
    products = products_of(model)
    layers: set[Module] = {p.layer for p in products if isinstance(p.layer, DenseModule)}
    layers = layers or set(map(model.get_submodule, survey(model).converted))
    layers -= skipped_layers({product.layer: [product.path] for product in products}, skip)
    chosen = [p for p in products if p.layer in layers and all(p.matrix().shape)]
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
    return chosen, [product for product in products if product.name not in names]


def _check_weight(product: Product, spec: CastSpec) -> None:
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
    if not amax_of([plain_values(weight)]).isfinite():
        raise ValueError(f"{name} holds NaN or infinity")


def _weight_amaxes(products: list[Product], share_scales: bool) -> dict[str, float]:
    """NVFP4's amax of each weight."""
    forward = {}
    for product in products:
        weight, peers = product.matrix(), getattr(product.layer, "_scale_peers", ())
        others = [] if isinstance(weight, QuantizedTensor) else peer_weights(peers)
        forward[product.name] = float(amax_of([weight, *others]))
    amaxes = dict(forward)
    for group in fused_groups(forward) if share_scales else ():
        amaxes |= dict.fromkeys(group, max(forward[name] for name in group))
    ours = (product.name for product in products if isinstance(product.layer, DenseModule))
    if changed := [name for name in ours if amaxes[name] != forward[name]]:
        warnings.warn(
            f"the weight of {first_of(changed)} is rounded anew, since a server needs one scale "
            "for q, k and v, or gate and up, and the forward pass used one each. Call "
            "te.convert(model) before training, or pass share_scales=False",
            stacklevel=4,
        )
    return amaxes


def _row_copy(weight: Tensor, spec: CastSpec, amax: float | None) -> kernels.Operand:
    """What the forward pass multiplies."""
    if isinstance(weight, QuantizedTensor):
        row = weight.copies().row
        if row is not None and (row.amax is None or float(row.amax) == amax):
            return row
    values = plain_values(weight)
    if amax is None:
        row = kernels.quantize(values, spec, True, False).row
    else:
        shared = values.new_tensor([amax], dtype=torch.float32)
        row = quantize_with_amax(values, spec, False, shared).row
    assert row is not None
    return row


def _packed_entry(
    product: Product, layout: Layout, spec: CastSpec, amax: float | None, input_amax: float | None
) -> Entry:
    row = _row_copy(product.matrix(), spec, amax)
    pieces = (t.cpu().split(list(product.parts.values())) for t in to_stored(product.name, row))
    entry = Entry({}, {})
    for part, codes, scales in zip(product.parts, *pieces, strict=True):
        key = qualified(product.path, part)
        keys = layout.keys(key, spec.format)
        entry.tensors.update({keys.codes: codes, keys.scales: scales})
        for name, value in ((keys.weight_global, amax), (keys.input_global, input_amax)):
            if value is not None:
                entry.tensors[name] = layout.global_scale(value)
        entry.notes[key] = Note(amax, row.spec.square)
    return entry


def _plain_entries(
    model: Module, packed: list[Product], dtype: torch.dtype | None
) -> Iterator[Entry]:
    """A tied tensor is stored once, under its first name."""
    for slot, *_ in plain_slots(model, packed):
        tensor = slot.tensor
        is_cast = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
        wanted = dtype if dtype is not None and is_cast else tensor.dtype
        values = plain_values(tensor)
        stored = values.to("cpu", wanted, copy=True).contiguous()
        if wanted != values.dtype and int(stored.isinf().sum()) > int(values.isinf().sum()):
            raise ValueError(f"{slot.key} holds values beyond the range of dtype={dtype}")
        yield Entry({slot.key: stored}, {})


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
        dtype: of the parameters that are not quantized; their own if None.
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
    if dtype is not None:
        check_wide_dtype("dtype", dtype)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must have a save_pretrained method, and {tokenizer!r} has none")
    check_whole(model)

    with replacing(folder, overwrite) as new:
        layout, (products, others) = LAYOUTS[format], _choose(model, skip)
        for product in products:
            _check_weight(product, spec)
        amaxes: dict[str, float] = {}
        inputs: dict[str, float] = {}
        if spec.format == "nvfp4":
            amaxes = _weight_amaxes(products, share_scales)
            inputs = {} if calibration is None else calibrate(model, products, recipe, calibration)

        packed = (
            _packed_entry(p, layout, spec, amaxes.get(p.name), inputs.get(p.name)) for p in products
        )
        plain = _plain_entries(model, products, dtype)
        write_tensors(new, itertools.chain(plain, packed), max_shard_bytes)

        ignored = list(dict.fromkeys(product.path for product in others))
        scheme = configs.Scheme(spec.format, spec.format == "mxfp8" or bool(inputs), ignored)
        layers = [product.layer for product in products]
        config = huggingface.config_of(model, dtype or products[0].matrix().dtype, layers)
        for name, content in configs.describe(layout, scheme, config).items():
            write_json(new / name, content)
        huggingface.save_generation_config(model, new)
        if tokenizer is not None:
            tokenizer.save_pretrained(new)
    return folder
