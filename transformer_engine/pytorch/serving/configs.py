"""The JSON that tells a server how a checkpoint is quantized."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from transformer_engine import __version__
from transformer_engine.pytorch.serving.files import CONFIG, MODELOPT_CONFIG, read_json
from transformer_engine.pytorch.serving.layouts import COMPRESSED_TENSORS, FORMATS, MODELOPT, Layout

Json = dict[str, Any]

_CT_NAMES = {"nvfp4": "nvfp4-pack-quantized", "mxfp8": "mxfp8-quantized"}
_CT_ARGUMENTS: dict[str, Json] = {
    "nvfp4": {"num_bits": 4, "group_size": 16, "strategy": "tensor_group"},
    "mxfp8": {"num_bits": 8, "group_size": 32, "strategy": "group"},
}
_MODELOPT_FORMATS = {"NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4", "MXFP8": "mxfp8"}


class Scheme(NamedTuple):
    format: str
    quantizes_inputs: bool
    ignored: list[str]  # the layers that stay in high precision


def _group(format: str, quantizes_inputs: bool, target: str) -> Json:
    weights = _CT_ARGUMENTS[format] | {
        "type": "float",
        "symmetric": True,
        "scale_dtype": str(FORMATS[format].scale_dtype),
        "dynamic": False,
    }
    inputs = weights | {"dynamic": "local" if format == "nvfp4" else True}
    return {
        "targets": [target],
        "format": _CT_NAMES[format],
        "weights": weights,
        "input_activations": inputs if quantizes_inputs else None,
    }


def _compressed_tensors(scheme: Scheme) -> Json:
    groups = {"group_0": _group(scheme.format, scheme.quantizes_inputs, "Linear")}
    if scheme.format == "nvfp4" and any(name.endswith(".experts") for name in scheme.ignored):
        # transformers (5.17 to 5.27) does not look at `ignore` for experts, and fails on those that
        # lack `weight_packed`. It takes them as they are if an 8-bit group has a target with
        # "experts" in it. This target matches no layer, so the group means nothing to a server.
        groups["group_1"] = _group("mxfp8", False, "re:^experts_are_not_quantized$")
    return {
        "quant_method": COMPRESSED_TENSORS.name,
        "format": _CT_NAMES[scheme.format],
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": scheme.ignored,
    }


def _modelopt(scheme: Scheme) -> tuple[Json, Json]:
    """The same facts for config.json, which vLLM reads, and for ModelOpt's own file."""
    producer = {"producer": {"name": "transformer_engine", "version": __version__}}
    algorithm = {
        "quant_algo": ("" if scheme.quantizes_inputs else "W4A16_") + scheme.format.upper(),
        "group_size": FORMATS[scheme.format].spec.block,
    }
    in_config = {"quant_method": MODELOPT.name, **algorithm, "ignore": scheme.ignored}
    quantization = algorithm | {"kv_cache_quant_algo": None, "exclude_modules": scheme.ignored}
    return in_config, producer | {"quantization": quantization}


def describe(layout: Layout, scheme: Scheme, model_config: Json) -> dict[str, Json]:
    """The JSON files of a checkpoint, by name."""
    if layout is COMPRESSED_TENSORS:
        return {CONFIG: model_config | {"quantization_config": _compressed_tensors(scheme)}}
    in_config, own_file = _modelopt(scheme)
    return {CONFIG: model_config | {"quantization_config": in_config}, MODELOPT_CONFIG: own_file}


def ignore_list(unquantized: Iterable[str], quantized: Iterable[str]) -> list[str]:
    """The layers that a server must not build as quantized ones, from the keys of matrices.

    vLLM builds all experts of a block as one layer. It looks that layer up by the block's name, or
    by the names of expert 0's projections, whatever the checkpoint calls them.
    """

    def experts_of(key: str) -> str | None:
        found = re.match(r"(.*\.)?experts(?=\.|$)", key)
        return found[0] if found else None

    layers = {key.removesuffix(".weight") for key in quantized}
    ignored = [key.removesuffix(".weight") for key in unquantized]
    with_quantized = set(map(experts_of, layers))
    for experts in dict.fromkeys(map(experts_of, ignored)):
        if experts is not None and experts not in with_quantized:
            ignored += [experts, *(f"{experts}.0.{role}_proj" for role in ("gate", "up", "down"))]
    return [name for name in dict.fromkeys(ignored) if name not in layers]


def _section(parent: Json, key: str, file: Path) -> Json:
    section = parent.get(key)
    if not isinstance(section, dict) or not section:
        raise ValueError(f"{key} in {file} is {section!r}; expected an object with entries")
    return section


def _compressed_tensors_formats(config: Json, file: Path) -> set[str]:
    for key in ("transform_config", "sparsity_config"):
        if config.get(key):
            raise NotImplementedError(f"{file} has a {key}, which te.load cannot apply")
    status = config.get("quantization_status", "compressed")
    if status != "compressed":
        raise ValueError(f"quantization_status in {file} is {status!r}; expected 'compressed'")
    formats = set()
    groups = _section(config, "config_groups", file)
    for name in groups:
        weights = _section(_section(groups, name, file), "weights", file)
        found = {key: weights.get(key) for key in ("type", "num_bits", "group_size", "strategy")}
        known = [f for f, wanted in _CT_ARGUMENTS.items() if found == wanted | {"type": "float"}]
        if not known:
            raise NotImplementedError(
                f"the weights of {name} in {file} are {found}; te.load reads NVFP4 and MXFP8"
            )
        formats.update(known)
    return formats


def _modelopt_formats(config: Json, file: Path) -> set[str]:
    if "quantization" in config:
        config = _section(config, "quantization", file)
    algorithm = config.get("quant_algo")
    format = _MODELOPT_FORMATS.get(str(algorithm).upper())
    if format is None:
        raise NotImplementedError(
            f"quant_algo in {file} is {algorithm!r}; te.load reads {', '.join(_MODELOPT_FORMATS)}"
        )
    block = FORMATS[format].spec.block
    if config.get("group_size") not in (None, block):
        raise ValueError(f"group_size in {file} is {config['group_size']!r}; expected {block}")
    return {format}


def identify(folder: Path) -> tuple[Layout, set[str]]:
    """A checkpoint's layout, and the formats that its weights may have."""
    file = folder / MODELOPT_CONFIG
    if file.exists():
        return MODELOPT, _modelopt_formats(_section(read_json(file), "quantization", file), file)
    file = folder / CONFIG
    whole = read_json(file)
    if whole.get("quantization_config") is None:
        raise ValueError(
            f"{folder} is no quantized checkpoint: it has no {MODELOPT_CONFIG}, and its {CONFIG} "
            "has no quantization_config"
        )
    config = _section(whole, "quantization_config", file)
    method = config.get("quant_method")
    if method == COMPRESSED_TENSORS.name:
        return COMPRESSED_TENSORS, _compressed_tensors_formats(config, file)
    if str(method).startswith(MODELOPT.name):  # vLLM also has modelopt_fp4
        return MODELOPT, _modelopt_formats(config, file)
    raise NotImplementedError(
        f"quant_method in {file} is {method!r}; te.load reads 'compressed-tensors' and 'modelopt'"
    )
