"""Decides which GPUs a build targets.

A target with the suffix `a` runs on one chip. One with `f` runs on that chip and on the later ones
of its family, and has every instruction that the Blackwell kernels use. cmake/archs.cmake completes
targets in the same way for those who run CMake directly.
"""

from __future__ import annotations

import re
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from build_tools.errors import BuildError

CudaVersion = tuple[int, int]

OLDEST = 80
HOPPER = 90  # its kernels need the `a` target
FIRST_BLACKWELL = 100
FAMILY_TARGETS_SINCE = (12, 9)
THOR_SINCE = (13, 0)  # as SM110
THOR_BEFORE_CUDA_13 = 101  # a family of its own, despite the number
GENERATIONS = {
    "volta": "7.0",
    "turing": "7.5",
    "ampere": "8.0;8.6",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell": "10.0;12.0",
}
_ENTRY = re.compile(r"(?:sm_?)?(\d{1,2})\.?(\d)([af]?)(\+ptx)?")


class Request(NamedTuple):
    """What to build for, in parse's entries. Host-only if both lists are empty."""

    listed: list[str]
    present: list[str]  # this machine's GPUs, which the build must cover too
    has_torch_list: bool = False


def parse(text: str, origin: str) -> list[str]:
    """Turns "9.0;12.0+PTX" into ["90", "120", "120-ptx"], without GPUs before SM80."""
    text = text.lower()
    for generation, members in GENERATIONS.items():
        text = text.replace(generation, members)
    entries = []
    for word in text.replace(";", " ").replace(",", " ").split():
        if word == "all":
            entries.append(word)
            continue
        match = _ENTRY.fullmatch(word)
        if match is None:
            raise BuildError(f"{origin} holds {word!r}; expected entries such as 90, 120f or 8.9")
        major, minor, suffix, ptx = match.groups()
        number = int(major + minor)
        if number < OLDEST:
            print(f"Leaving out SM{number} from {origin}: the kernels need SM{OLDEST} or later.")
            continue
        if (suffix and number < HOPPER) or (suffix == "f" and number < FIRST_BLACKWELL):
            raise BuildError(f"{origin} holds {word!r}, but SM{number} takes no suffix {suffix}")
        entries.append(f"{number}{suffix}")
        if ptx:
            entries.append(f"{number}-ptx")
    return entries


def _with_suffix(entry: str, cuda: CudaVersion) -> str:
    if not entry.isdecimal() or int(entry) < HOPPER:
        return entry
    has_family = int(entry) >= FIRST_BLACKWELL and cuda >= FAMILY_TARGETS_SINCE
    return entry + ("f" if has_family else "a")


def all_targets(cuda: CudaVersion) -> list[str]:
    """What a release wheel holds, and NVTE_CUDA_ARCHS=all builds, with that compiler."""
    thor = ["110"] if cuda >= THOR_SINCE else []
    return [_with_suffix(entry, cuda) for entry in ("80", "89", "90", "100", *thor, "120")]


def complete(entries: Sequence[str], cuda: CudaVersion) -> list[str]:
    """Turns parse's entries into nvcc's targets: expands `all` and adds missing suffixes."""
    targets = []
    for entry in entries:
        targets += all_targets(cuda) if entry == "all" else [_with_suffix(entry, cuda)]
    return list(dict.fromkeys(targets))


def covers(target: str, gpu: int) -> bool:
    """Whether the target gives that GPU all its kernels. PTX does not: it has no attention."""
    if not target.endswith("f") or gpu == THOR_BEFORE_CUDA_13:
        return target.rstrip("af") == str(gpu)
    first = int(target.removesuffix("f"))
    return first // 10 == gpu // 10 and first <= gpu and first != THOR_BEFORE_CUDA_13


def query_gpus(field: str) -> str:
    """What nvidia-smi says of each of this machine's GPUs, one a line."""
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def read_request(environ: Mapping[str, str]) -> Request:
    """NVTE_CUDA_ARCHS alone, else TORCH_CUDA_ARCH_LIST and the GPUs present.

    Containers set TORCH_CUDA_ARCH_LIST for other packages, often before this machine's GPU existed.
    """
    explicit = environ.get("NVTE_CUDA_ARCHS", "").strip()
    if explicit.lower() == "none":
        return Request([], [])
    if explicit:
        listed = parse(explicit, "NVTE_CUDA_ARCHS")
        if not listed:
            raise BuildError(f"NVTE_CUDA_ARCHS={explicit} names no GPU from SM{OLDEST} on")
        return Request(listed, [])
    torch_list = environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    listed = parse(torch_list, "TORCH_CUDA_ARCH_LIST")
    capabilities = filter(_ENTRY.fullmatch, query_gpus("compute_cap").split())
    return Request(listed, parse(" ".join(capabilities), "the GPUs"), bool(torch_list))


def choose(request: Request, cuda: CudaVersion) -> list[str]:
    """The targets that serve the request with that compiler."""
    targets = complete(request.listed, cuda)
    if "all" in request.listed and cuda < THOR_SINCE:
        lacking = "Thor" if cuda >= FAMILY_TARGETS_SINCE else "B300, DGX Spark and Thor"
        print(f"With CUDA {cuda[0]}.{cuda[1]}, `all` leaves out {lacking}; CUDA 13.0 does not.")
    for gpu in request.present:
        if any(covers(target, int(gpu)) for target in targets):
            continue
        targets.append(_with_suffix(gpu, cuda))
        if request.has_torch_list:
            print(
                f"TORCH_CUDA_ARCH_LIST leaves out this machine's SM{gpu}, so {targets[-1]} is "
                "built too. Set NVTE_CUDA_ARCHS to build only what it lists."
            )
    return targets
