"""Decides which GPUs a build targets."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

OLDEST = 80
# From here on the instructions that the kernels use need the chip-specific `a` target.
FIRST_WITH_SUFFIX = 90
FAMILIES = {
    "volta": "7.0",
    "turing": "7.5",
    "ampere": "8.0;8.6",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell": "10.0;12.0",
}
_ENTRY = re.compile(r"(?:sm_?)?(\d{1,2})\.?(\d)([af]?)(\+ptx)?")


class BuildError(RuntimeError):
    """The build cannot go on; the message says what to change."""


def parse(text: str, origin: str) -> list[str]:
    """Turns "9.0;12.0+PTX" or "90a 120" into CMake's NVTE_CUDA_ARCHS, without cards before SM80."""
    text = text.lower()
    for family, members in FAMILIES.items():
        text = text.replace(family, members)
    targets = []
    for entry in text.replace(";", " ").replace(",", " ").split():
        match = _ENTRY.fullmatch(entry)
        if match is None:
            raise BuildError(f"{origin} holds {entry!r}; expected entries such as 90, 120a or 8.9")
        major, minor, suffix, ptx = match.groups()
        number = int(major + minor)
        if number < OLDEST:
            print(f"Leaving out SM{number} from {origin}: the kernels need SM{OLDEST} or later.")
            continue
        if number >= FIRST_WITH_SUFFIX:
            suffix = suffix or "a"
        elif suffix:
            raise BuildError(f"{origin} holds {entry!r}, but SM{number} takes no suffix")
        targets.append(f"{number}{suffix}")
        if ptx:
            targets.append(f"{number}-ptx")
    return list(dict.fromkeys(targets))


def find_nvcc(environ: Mapping[str, str]) -> str | None:
    """CUDACXX, then CUDA_HOME or CUDA_PATH, then the PATH, then the usual place."""
    if environ.get("CUDACXX"):
        found = shutil.which(environ["CUDACXX"])
        if found is None:
            raise BuildError(f"CUDACXX names {environ['CUDACXX']}, which is not a program")
        return found
    homes = [environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if environ.get(name)]
    folders = [str(Path(home, "bin")) for home in homes]
    folders += [environ.get("PATH", ""), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def present_gpus() -> str:
    """The compute capabilities of this machine's GPUs, one a line."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return ""
    return "\n".join(filter(_ENTRY.fullmatch, answer.stdout.split()))


def choose(environ: Mapping[str, str], nvcc: str | None) -> list[str]:
    """NVTE_CUDA_ARCHS, else TORCH_CUDA_ARCH_LIST, else the GPUs present. Empty is host-only."""
    explicit = environ.get("NVTE_CUDA_ARCHS", "").strip()
    if explicit.lower() == "none":
        return []
    if explicit:
        targets = parse(explicit, "NVTE_CUDA_ARCHS")
        if not targets:
            raise BuildError(f"NVTE_CUDA_ARCHS={explicit} names no card from SM{OLDEST} on")
        if nvcc is None:
            raise BuildError(
                f"NVTE_CUDA_ARCHS={explicit} needs nvcc, which was not found; set CUDA_HOME, or "
                "NVTE_CUDA_ARCHS=none for a host-only build"
            )
        return targets

    listed = environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    targets = parse(listed, "TORCH_CUDA_ARCH_LIST") if listed else parse(present_gpus(), "the GPUs")
    if targets and nvcc is None:
        print(f"nvcc was not found, so this build is host-only although {targets} were wanted.")
        return []
    return targets
