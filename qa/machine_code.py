"""Reads the kernels out of a library, with cuobjdump and nvdisasm."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from build_tools.toolkit import wheel_folders

_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")
_CUBIN = re.compile(r"elf code:\s+=+\s+arch = sm_(\w+)(.*)", re.S)
_OPCODE = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", re.M)


class Kernel(NamedTuple):
    name: str  # mangled
    registers: int
    stack_bytes: int
    shared_bytes: int  # static only: the binary does not record the dynamic part
    opcodes: frozenset[str]

    def holds(self, pattern: str) -> bool:
        return any(re.match(pattern, opcode) for opcode in self.opcodes)


def _cuobjdump(*arguments: str | Path) -> str:
    path = os.pathsep.join([*map(str, wheel_folders()), os.environ.get("PATH", "")])
    if not (shutil.which("nvdisasm", path=path) and (tool := shutil.which("cuobjdump", path=path))):
        sys.exit("error: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm")
    environment = os.environ | {"PATH": path}
    answer = subprocess.run([tool, *arguments], env=environment, capture_output=True, text=True)
    if answer.returncode and "does not contain device code" not in answer.stderr:
        sys.exit(f"error: {answer.stderr.strip()}")
    return answer.stdout


def _listings(*arguments: str | Path) -> list[tuple[str, str]]:
    """The target of each cubin, and what cuobjdump prints for that cubin.

    Only the header tells a family target from a plain one: `--list-elf` calls 120f sm_120, and
    `-arch` ignores the suffix.
    """
    sections = re.split(r"^Fatbin ", _cuobjdump(*arguments), flags=re.M)
    return [(match[1], match[2]) for match in map(_CUBIN.match, sections) if match]


def cubins(library: Path) -> Counter[str]:
    """How many there are for each target. A host-only library has none."""
    return Counter(target for target, _ in _listings("-res-usage", library))


def kernels(library: Path, target: str) -> list[Kernel]:
    def dump(option: str) -> str:
        listings = _listings(option, "-arch", f"sm_{target}", library)
        return "".join(text for own_target, text in listings if own_target == target)

    parts = re.split(r"Function : (\S+)", dump("-sass"))
    code = dict(zip(parts[1::2], parts[2::2], strict=True))
    return [
        Kernel(
            name, int(registers), int(stack), int(shared), frozenset(_OPCODE.findall(code[name]))
        )
        for name, registers, stack, shared in _USAGE.findall(dump("-res-usage"))
    ]
