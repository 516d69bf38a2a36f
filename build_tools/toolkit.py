"""Finds the CUDA compiler: a toolkit's, or else that of NVIDIA's wheels.

Run as a module, it prints what pip must install before a build without isolation, if anything.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from build_tools import archs
from build_tools.errors import BuildError, reported

OLDEST_RELEASE = (12, 8)
# CUDA 12's wheels hold no nvcc.
WHEELS_RELEASE = (13, 0)
WHEELS = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]=={}.{}.*".format(*WHEELS_RELEASE)
WHEELS_DRIVER = 580
USUAL_FOLDER = "/usr/local/cuda/bin"


class Plan(NamedTuple):
    """No targets means host-only. Targets without an nvcc need the wheels to be installed."""

    targets: list[str]
    nvcc: Path | None


def _ask(nvcc: Path, option: str) -> str:
    try:
        return subprocess.check_output([nvcc, option], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"{nvcc} does not run ({error}); set CUDACXX to another nvcc") from None


def release_of(nvcc: Path | None) -> archs.CudaVersion:
    """None stands for the nvcc of the wheels that the build would fetch."""
    if nvcc is None:
        return WHEELS_RELEASE
    match = re.search(r"release (\d+)\.(\d+)", _ask(nvcc, "--version"))
    if match is None:
        raise BuildError(f"{nvcc} is not NVIDIA's nvcc; set CUDACXX to that")
    return int(match[1]), int(match[2])


def wheel_folders() -> list[Path]:
    """Where NVIDIA's installed wheels keep their programs."""
    wheels = find_spec("nvidia")
    roots = (wheels.submodule_search_locations or []) if wheels else []
    return [folder for root in roots for folder in sorted(Path(root).glob("*/bin"))]


def find_nvcc(environ: Mapping[str, str]) -> Path | None:
    """CUDACXX, else the first that is new enough: CUDA_HOME's, the PATH's, the wheels'."""
    oldest = "CUDA {}.{}".format(*OLDEST_RELEASE)
    if named := environ.get("CUDACXX"):
        found = shutil.which(named)
        if found is None:
            raise BuildError(f"CUDACXX names {named}, which is not a program")
        if release_of(Path(found)) < OLDEST_RELEASE:
            raise BuildError(f"CUDACXX names {named}, which is older than {oldest}")
        return Path(found).absolute()
    homes = [Path(environ[name], "bin") for name in ("CUDA_HOME", "CUDA_PATH") if environ.get(name)]
    for folder in (*homes, environ.get("PATH", ""), USUAL_FOLDER, *wheel_folders()):
        if found := shutil.which("nvcc", path=str(folder)):
            if release_of(Path(found)) >= OLDEST_RELEASE:
                return Path(found).absolute()
            print(f"Passing over {found}, which is older than {oldest}.")
    return None


def _require_targets(nvcc: Path, targets: list[str]) -> None:
    known = re.findall(r"\d+", _ask(nvcc, "--list-gpu-code"))
    major, minor = release = release_of(nvcc)
    for target in targets:
        number = target.removesuffix("-ptx").rstrip("af")
        if number not in known or (target.endswith("f") and release < archs.FAMILY_TARGETS_SINCE):
            raise BuildError(
                f"{nvcc}, of CUDA {major}.{minor}, cannot compile for {target}; set CUDACXX to a "
                "newer nvcc, or NVTE_CUDA_ARCHS to other targets"
            )


def plan(environ: Mapping[str, str]) -> Plan:
    request = archs.read_request(environ)
    if not request.listed and not request.present:
        return Plan([], None)
    nvcc = find_nvcc(environ)
    targets = archs.choose(request, release_of(nvcc))
    if nvcc:
        _require_targets(nvcc, targets)
        return Plan(targets, nvcc)
    # Targets that are asked for by name may be meant for another machine.
    drivers = re.findall(r"^\d+", archs.query_gpus("driver_version"), re.M)
    if drivers and int(drivers[0]) < WHEELS_DRIVER and not environ.get("NVTE_CUDA_ARCHS"):
        print(
            f"This build is host-only: there is no nvcc, and the code of NVIDIA's compiler wheels "
            f"needs driver {WHEELS_DRIVER}, not {drivers[0]}. Update it, or install CUDA 12.8."
        )
        return Plan([], None)
    return Plan(targets, None)


def requirements(environ: Mapping[str, str]) -> list[str]:
    """What pip must add to the build's environment."""
    targets, nvcc = plan(environ)
    return [WHEELS] if targets and nvcc is None else []


if __name__ == "__main__":
    with reported(), contextlib.redirect_stdout(sys.stderr):
        needed = requirements(os.environ)
    print(*needed)
