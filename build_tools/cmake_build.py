"""The setuptools command that runs CMake."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension
from setuptools.command.build_ext import build_ext

from build_tools import toolkit
from build_tools.errors import BuildError, reported

ROOT = Path(__file__).resolve().parent.parent


def _switch(name: str) -> str:
    value = os.environ.get(name) or "0"
    if value not in ("0", "1"):
        raise BuildError(f"{name} is {value!r}; expected 0 or 1")
    return f"-D{name}={value}"


def _jobs() -> str:
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    if not jobs.isdecimal() or int(jobs) == 0:
        raise BuildError(f"MAX_JOBS is {jobs!r}; expected a positive integer")
    return jobs


def _compiler_options(system: str) -> list[str]:
    """On Windows, CMake would take a MinGW on the PATH, which suits neither Python nor nvcc."""
    if system != "win32" or os.environ.get("CXX"):
        return []
    if shutil.which("cl") is None:
        raise BuildError(
            "cl.exe is not on the PATH; build in Visual Studio 2022's x64 Native Tools Command "
            "Prompt, as docs/windows.md describes"
        )
    return ["-DCMAKE_C_COMPILER=cl", "-DCMAKE_CXX_COMPILER=cl"]


def cmake_options(system: str = sys.platform) -> list[str]:
    """The options that the environment asks for. CMake reads a backslash as an escape."""
    targets, nvcc = toolkit.plan(os.environ)
    if targets and nvcc is None:
        raise BuildError(
            f"building for {', '.join(targets)} needs nvcc, which was not found. Leave out "
            "--no-build-isolation, and pip fetches one; or set CUDA_HOME; or set "
            "NVTE_CUDA_ARCHS=none for a host-only build"
        )
    print(f"Building the core for: {', '.join(['the host', *targets])}")
    return [
        f"-DNVTE_CUDA_ARCHS={';'.join(targets)}",
        "-DNVTE_BUILD_PYTHON=ON",
        f"-DPython_EXECUTABLE={Path(sys.executable).as_posix()}",
        f"-Dpybind11_DIR={Path(pybind11.get_cmake_dir()).as_posix()}",
        _switch("NVTE_DISABLE_NATIVE_BLOCK_SCALING"),
        _switch("NVTE_BUILD_TESTS"),
        *_compiler_options(system),
        *([f"-DCMAKE_CUDA_COMPILER={nvcc.as_posix()}"] if nvcc else []),
    ]


class CMakeBuild(build_ext):
    """Puts the core library, its binding and XLA's handlers into transformer_engine/common."""

    def run(self) -> None:
        (extension,) = self.extensions
        with reported():
            self.build_extension(extension)

    def build_extension(self, ext: Extension) -> None:
        folder = Path(os.environ.get("NVTE_BUILD_DIR") or self.build_temp).resolve()
        target = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        steps = {
            "configure": ["-S", str(ROOT), "-B", str(folder), "-G", "Ninja", *cmake_options()],
            "compile": ["--build", str(folder), "--parallel", _jobs()],
            "install": ["--install", str(folder), "--prefix", str(target)],
        }
        # The cache of an earlier build may name tools of a build environment that is gone.
        (folder / "CMakeCache.txt").unlink(missing_ok=True)
        for step, arguments in steps.items():
            if subprocess.run(["cmake", *arguments]).returncode:
                raise BuildError(f"CMake could not {step} the core; its messages are above")
