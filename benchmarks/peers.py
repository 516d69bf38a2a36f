"""torchao's layers and casts, compiled as its manual advises. Empty if it is not installed."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from transformer_engine.cli.bench import LinearCase
from transformer_engine.cli.timing import Step


def _installed() -> bool:
    if find_spec("torchao") is None:
        print("torchao is not installed, so its rows are left out.", file=sys.stderr)
    return find_spec("torchao") is not None


def linear_steps(case: LinearCase) -> dict[str, Step]:
    if not _installed():
        return {}
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    steps = {}
    for name, recipe in (("per-tensor", "tensorwise"), ("per-row", "rowwise")):
        config = Float8LinearConfig.from_recipe_name(recipe)
        layer = convert_to_float8_training(torch.nn.Sequential(case.plain_layer()), config=config)
        steps[f"torchao {name} FP8, compiled"] = case.step(layer, torch.compile(layer))
    return steps


def casts() -> dict[str, Callable[[Tensor], object]]:
    """Rows and columns of each format, by the name of the format."""
    if not _installed():
        return {}
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    def mxfp8(x: Tensor) -> object:
        mode = ScaleCalculationMode.RCEIL
        return [to_mx(m, torch.float8_e4m3fn, 32, mode) for m in (x, x.T.contiguous())]

    def nvfp4(x: Tensor) -> object:
        scale = per_tensor_amax_to_scale(x.abs().amax())
        return [nvfp4_quantize(m, 16, scale) for m in (x, x.T.contiguous())]

    return {"mxfp8": torch.compile(mxfp8), "nvfp4": torch.compile(nvfp4)}
