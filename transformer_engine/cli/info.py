"""GPUs, versions, probes, and the path that each recipe takes. Nothing is sent anywhere."""

from __future__ import annotations

import argparse
import json
import os
import platform
import warnings
from collections.abc import Callable
from typing import Any

import torch

import transformer_engine
from transformer_engine.cli.common import all_devices, name_of, recipes, table
from transformer_engine.common.library import core, cublaslt_version, facts_of
from transformer_engine.common.plan import PRECISIONS, plan_for
from transformer_engine.pytorch.quant import native, route_for
from transformer_engine.pytorch.quant.native.fields import index_of
from transformer_engine.pytorch.quantization import get_matmul_precision


def _cuda_version(number: int) -> str | None:
    return f"{number // 1000}.{number % 1000 // 10}" if number else None


def _cublas_version(number: int) -> str | None:
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}" if number else None


def _answer(question: Callable[[int], object], device: torch.device) -> object:
    """Returns the answer, or the error as text: this command must work on a broken set-up."""
    try:
        return native.why_not(device) or question(index_of(device))
    except (RuntimeError, ValueError) as error:
        return str(error)


def _path(device: torch.device, format: str, precision: str) -> dict[str, str | None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            route = route_for(device, format, precision)
    except (RuntimeError, ValueError) as error:
        return {"backend": None, "path": None, "reason": str(error)}
    return {"backend": route.backend.NAME, "path": route.path, "reason": route.reason}


def _describe(device: torch.device) -> dict[str, Any]:
    probes = {
        "compute_capability": lambda index: facts_of(index).compute_capability or None,
        "native_mxfp8": core.is_mxfp8_supported,
        "native_nvfp4": core.is_nvfp4_supported,
        "non_tn_fp8_gemm": core.is_non_tn_fp8_gemm_supported,
    }
    return {
        "device": str(device),
        "name": name_of(device),
        "probes": {name: _answer(question, device) for name, question in probes.items()},
        "paths": {
            name: {p: _path(device, plan_for(recipe).x.format, p) for p in PRECISIONS}
            for name, recipe in recipes().items()
        },
    }


def collect() -> dict[str, Any]:
    return {
        "versions": {
            "transformer_engine": transformer_engine.__version__,
            "python": platform.python_version(),
            "platform": platform.platform(),
            "torch": torch.__version__,
            "built_for": core.built_archs() or "host only",
            "cuda_driver": _cuda_version(core.cuda_driver_version()),
            "cuda_runtime": _cuda_version(core.cuda_runtime_version()),
            "cublaslt": _cublas_version(cublaslt_version()),
        },
        "matmul_precision": get_matmul_precision(),
        "environment": {k: v for k, v in sorted(os.environ.items()) if k.startswith("NVTE_")},
        "devices": [_describe(device) for device in all_devices()],
    }


def _print_fields(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        print(f"{name:<19} {'none' if value is None else value}")


def run(options: argparse.Namespace) -> int:
    report = collect()
    if options.json:
        print(json.dumps(report, indent=2))
        return 0
    precision = {"matmul_precision": report["matmul_precision"]}
    _print_fields(report["versions"] | precision | report["environment"])
    for device in report["devices"]:
        print(f"\n{device['device']}: {device['name']}")
        _print_fields(device["probes"])
        rows = [
            (recipe, precision, *path.values())
            for recipe, paths in device["paths"].items()
            for precision, path in paths.items()
        ]
        print(table(("recipe", "precision", "back end", "path", "why"), rows))
    return 0
