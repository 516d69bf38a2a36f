"""Loads the cuBLASLt of NVIDIA's wheels, which the extras core_cu12 and core_cu13 install.

The core takes the file that NVTE_CUBLASLT_LIBRARY names, else a copy that is already loaded, else
the system's. A wheel's is on no search path, so it has to be loaded for the core to find it.
"""

from __future__ import annotations

import ctypes
import os
import sys
from importlib.util import find_spec
from pathlib import Path

_CUDA_RELEASES = (13, 12)

if sys.platform == "win32":
    _FILE_NAME, _FOLDERS = "cublasLt64_{}.dll", "*/bin/**"

    def _is_loaded(name: str) -> bool:
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        return find(name) is not None

else:
    _FILE_NAME, _FOLDERS = "libcublasLt.so.{}", "*/lib"

    def _is_loaded(name: str) -> bool:
        try:
            ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
        except OSError:
            return False
        return True


def find_in_wheels(driver_version: int) -> Path | None:
    """Returns the newest cuBLASLt that the driver runs. 12080 is CUDA 12.8, and 0 is unknown."""
    wheels = find_spec("nvidia")
    roots = (wheels.submodule_search_locations or []) if wheels else []
    files = (
        file
        for release in _CUDA_RELEASES
        if not 0 < driver_version < 1000 * release
        for root in roots
        for file in Path(root).glob(f"{_FOLDERS}/{_FILE_NAME.format(release)}")
    )
    return next(files, None)


def load_from_wheel(driver_version: int) -> None:
    """Loads a wheel's cuBLASLt, unless the user has named a file or the framework loaded one."""
    names = [_FILE_NAME.format(release) for release in _CUDA_RELEASES]
    if os.environ.get("NVTE_CUBLASLT_LIBRARY") or any(map(_is_loaded, names)):
        return
    if file := find_in_wheels(driver_version):
        try:
            ctypes.CDLL(str(file))
        except OSError as error:
            raise RuntimeError(
                f"{file} did not load ({error}); install its wheel again, or set "
                "NVTE_CUBLASLT_LIBRARY to another cuBLASLt"
            ) from None
