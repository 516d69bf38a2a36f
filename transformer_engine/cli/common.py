"""What the commands share."""

from __future__ import annotations

import torch

from transformer_engine.common.recipe import RECIPE_NAMES, Recipe
from transformer_engine.common.tables import table

__all__ = ["all_devices", "name_of", "recipes", "table"]


def recipes() -> dict[str, Recipe]:
    return {name: kind() for kind, name in RECIPE_NAMES.items()}


def all_devices() -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *gpus]


def name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"
