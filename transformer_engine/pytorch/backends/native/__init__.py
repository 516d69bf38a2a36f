"""The compiled core: threaded loops on a CPU, CUDA kernels and cuBLASLt on a GPU."""

from __future__ import annotations

import torch

from transformer_engine.common.library import choose_path, core, facts_of
from transformer_engine.pytorch.backends.native.casts import (
    dequantize,
    quantize,
    quantize_into,
    quantize_part,
)
from transformer_engine.pytorch.backends.native.fields import index_of
from transformer_engine.pytorch.backends.native.norms import norm_backward, norm_statistics
from transformer_engine.pytorch.backends.native.products import gemm
from transformer_engine.pytorch.backends.native.scales import update_scales

__all__ = [
    "NAME",
    "dequantize",
    "gemm",
    "norm_backward",
    "norm_statistics",
    "path",
    "quantize",
    "quantize_into",
    "quantize_part",
    "update_scales",
    "why_not",
]

NAME = "native"
_REBUILD = "with nvcc on the PATH, run `pip install .` in the source folder on this machine"


def why_not(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return "the core runs on CPUs and NVIDIA GPUs only"
    if not core.built_archs():
        return f"the core was built host-only; {_REBUILD}"
    if core.device_count() == 0:
        return (
            f"the core's CUDA runtime ({core.cuda_runtime_version()}) finds no GPU with this "
            f"driver ({core.cuda_driver_version()}); update the driver or build with an older CUDA"
        )
    facts = facts_of(index_of(device))
    if facts.compute_capability < 80:
        return f"SM{facts.compute_capability} is older than SM80"
    if not facts.has_kernels:
        built = core.built_archs()
        return f"the core was built for {built}, not for SM{facts.compute_capability}; {_REBUILD}"
    return None


def path(device: torch.device, format: str, precision: str) -> tuple[str, str]:
    return choose_path(facts_of(index_of(device)), format, precision)
