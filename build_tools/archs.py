"""Decides which GPUs a build targets."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Mapping

from build_tools.errors import BuildError

# What a release wheel holds, and NVTE_CUDA_ARCHS=all builds.
RELEASE = ("80", "89", "90a", "100a", "120a", "121a")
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
    "all": ";".join(RELEASE),
}
_ENTRY = re.compile(r"(?:sm_?)?(\d{1,2})\.?(\d)([af]?)(\+ptx)?")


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


def query_gpus(field: str) -> str:
    """What nvidia-smi says of each of this machine's GPUs, one a line."""
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def choose(environ: Mapping[str, str]) -> list[str]:
    """NVTE_CUDA_ARCHS, else TORCH_CUDA_ARCH_LIST, else the GPUs present. Empty is host-only."""
    explicit = environ.get("NVTE_CUDA_ARCHS", "").strip()
    if explicit.lower() == "none":
        return []
    if explicit:
        targets = parse(explicit, "NVTE_CUDA_ARCHS")
        if not targets:
            raise BuildError(f"NVTE_CUDA_ARCHS={explicit} names no card from SM{OLDEST} on")
        return targets
    if listed := environ.get("TORCH_CUDA_ARCH_LIST", "").strip():
        return parse(listed, "TORCH_CUDA_ARCH_LIST")
    return parse(" ".join(filter(_ENTRY.fullmatch, query_gpus("compute_cap").split())), "the GPUs")
