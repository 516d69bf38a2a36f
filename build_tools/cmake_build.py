"""The setuptools command that runs CMake."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension
from setuptools.command.build_ext import build_ext

from build_tools import archs

ROOT = Path(__file__).resolve().parent.parent


def _switch(name: str) -> str:
    value = os.environ.get(name) or "0"
    if value not in ("0", "1"):
        raise archs.BuildError(f"{name} is {value!r}; expected 0 or 1")
    return f"-D{name}={value}"


def cmake_options() -> list[str]:
    """The options that the environment asks for."""
    nvcc = archs.find_nvcc(os.environ)
    targets = archs.choose(os.environ, nvcc)
    print(f"Building the core for: {', '.join(['the host', *targets])}")
    options = [
        f"-DNVTE_CUDA_ARCHS={';'.join(targets)}",
        "-DNVTE_BUILD_PYTHON=ON",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        _switch("NVTE_DISABLE_NATIVE_BLOCK_SCALING"),
        _switch("NVTE_BUILD_TESTS"),
    ]
    if targets:
        options.append(f"-DCMAKE_CUDA_COMPILER={nvcc}")
    return options


class CMakeBuild(build_ext):
    """Puts the core library and its binding into transformer_engine/common."""

    def run(self) -> None:
        (extension,) = self.extensions
        try:
            self.build_extension(extension)
        except archs.BuildError as error:
            raise SystemExit(f"error: {error}") from None

    def build_extension(self, ext: Extension) -> None:
        folder = Path(os.environ.get("NVTE_BUILD_DIR") or self.build_temp).resolve()
        target = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        # The cache of an earlier build may name tools of a build environment that is gone.
        (folder / "CMakeCache.txt").unlink(missing_ok=True)
        for command in (
            ["-S", str(ROOT), "-B", str(folder), "-G", "Ninja", *cmake_options()],
            ["--build", str(folder), "--parallel", jobs],
            ["--install", str(folder), "--prefix", str(target)],
        ):
            subprocess.run(["cmake", *command], check=True)
