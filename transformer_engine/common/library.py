"""The compiled core, and the numbers of its enumerations."""

from __future__ import annotations

import enum
import functools
import logging
from typing import NamedTuple

from transformer_engine.common.arguments import env_flag
from transformer_engine.common.cublaslt import load_from_wheel
from transformer_engine.common.plan import PRECISIONS

try:
    import transformer_engine.common._core as core
except ImportError as error:
    raise ImportError(
        f"the compiled core of transformer_engine did not load ({error}). In a source checkout, "
        "build it with `pip install -e .`, or run Python from another folder."
    ) from error

__all__ = ["HOST", "DType", "DeviceFacts", "NotSupportedError", "choose_path", "core", "facts_of"]

NotSupportedError = core.NotSupportedError
HOST = -1
WORKSPACE_ALIGNMENT = 256
RUN_BY_US = (0, 90)  # compute capabilities that we tested; others get a check on first use
_LOG = logging.getLogger("transformer_engine")
_REBUILD = (
    "run `pip install .` in the source folder on this machine. Without a CUDA toolkit it fetches "
    "NVIDIA's compiler, which needs driver 580 or later"
)


class DType(enum.IntEnum):
    """Mirrors the C API's NVTEDType."""

    kByte = 0
    kInt16 = 1
    kInt32 = 2
    kInt64 = 3
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat8E8M0 = 9
    kFloat4E2M1 = 10


NARROW_DTYPES = {
    "e4m3": DType.kFloat8E4M3,
    "e5m2": DType.kFloat8E5M2,
    "e8m0": DType.kFloat8E8M0,
    "e2m1": DType.kFloat4E2M1,
    "fp32": DType.kFloat32,
}
SCALING_MODES = {"mxfp8": 1, "nvfp4": 2, "fp8": 3, "fp8_block": 4}
SQUARE_FP8_MODE = 5
LAYOUTS = {"plain": 0, "gemm": 1, "folded": 2}
PATHS = ("decoded", "native", "folded", "rounded", "spread")


class DeviceFacts(NamedTuple):
    """Mirrors the C API's NVTEDeviceFacts."""

    compute_capability: int
    driver_version: int
    cublaslt_version: int
    has_kernels: bool = True
    native_disabled: bool = False


def log(message: str) -> None:
    # Warnings are the least that Python's logging prints without being set up.
    _LOG.log(logging.WARNING if env_flag("NVTE_DEBUG") else logging.DEBUG, message)


@functools.cache
def _offer_cublaslt() -> None:
    """Loads a wheel's cuBLASLt. At import, the framework may not have loaded its own copy yet."""
    load_from_wheel(core.cuda_driver_version())


def cublaslt_version() -> int:
    """Returns cuBLASLt's version, or 0 if the library is not found."""
    _offer_cublaslt()
    return core.cublaslt_version()


def facts_of(device: int) -> DeviceFacts:
    if device != HOST:
        _offer_cublaslt()
    return DeviceFacts(*core.device_facts(device))


def choose_path(facts: DeviceFacts, format: str, precision: str) -> tuple[str, str]:
    """Returns a GEMM's path and the reason. Raises NotSupportedError, with the fix, if none."""
    path, reason = core.choose_gemm_path(facts, SCALING_MODES[format], PRECISIONS.index(precision))
    return PATHS[path], reason


def layout_for(path: str) -> str:
    """Returns the layout that the path's GEMM reads with the least preparation."""
    return "folded" if path == "folded" else "gemm"


def why_no_gpu() -> str | None:
    """The reason why the core sees no GPU at all, if any."""
    if not core.built_archs():
        return f"the core was built host-only; {_REBUILD}"
    if core.device_count() == 0:
        return (
            f"the core's CUDA runtime ({core.cuda_runtime_version()}) finds no GPU with this "
            f"driver ({core.cuda_driver_version()}); update the driver or build with an older CUDA"
        )
    return None


def why_not_arch(facts: DeviceFacts) -> str | None:
    if facts.compute_capability < 80:
        return f"SM{facts.compute_capability} is older than SM80"
    if not facts.has_kernels:
        built = core.built_archs()
        return f"the core was built for {built}, not for SM{facts.compute_capability}; {_REBUILD}"
    return None
