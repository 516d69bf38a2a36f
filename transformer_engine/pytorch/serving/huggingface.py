"""What a Hugging Face model needs besides its tensors. transformers is imported only for one."""

from __future__ import annotations

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from transformer_engine.pytorch.serving.files import CONFIG, read_json


def _is_pretrained(model: Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def config_of(model: Any, dtype: torch.dtype, packed: list[Module]) -> dict[str, Any]:
    """Its config.json, which is empty for any other model."""
    if not _is_pretrained(model):
        return {}
    config: dict[str, Any] = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__]
    config["dtype"] = str(dtype).removeprefix("torch.")
    if model.get_output_embeddings() in packed:
        config["tie_word_embeddings"] = False  # the embedding stays in high precision
    return config


def save_generation_config(model: Any, folder: Path) -> None:
    if _is_pretrained(model) and getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")


def model_class(config: Any) -> Any:
    """The class of transformers that a config was saved from, or None. No remote code is run."""
    transformers, names = import_module("transformers"), config.architectures
    kind = getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    return kind if is_model else None


def _on_meta(module: Module, name: str, parameter: Parameter | None) -> Parameter | None:
    if parameter is None or parameter.is_meta:  # a tie assigns one that is there already
        return None
    return Parameter(parameter.to("meta"), parameter.requires_grad)


def empty_model(folder: Path, dtype: torch.dtype | None) -> Module:
    """The folder's model, with its parameters on the meta device. Its buffers are computed."""
    if "model_type" not in read_json(folder / CONFIG):
        raise ValueError(
            f"{folder / CONFIG} has no model_type, so it describes no Hugging Face model; build "
            "the model, on the meta device if you like, and call te.load(model, folder)"
        )
    transformers = import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    vars(config).pop("quantization_config", None)
    kind = model_class(config)
    if kind is None:
        raise ValueError(
            f"architectures in {folder / CONFIG} is {config.architectures!r}, which names no "
            "model of transformers; build the model and call te.load(model, folder)"
        )
    with register_module_parameter_registration_hook(_on_meta):  # type: ignore[arg-type]
        model = kind._from_config(config, dtype=dtype or config.dtype)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    built: Module = model.eval()
    return built
