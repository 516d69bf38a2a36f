"""Reads the machine code of a built core, which is how cards that we cannot run are checked.

Every kernel must be free of spills and of calls into the driver, and fit 99 KB of shared memory.
On Blackwell the casts must use the hardware E2M1 and E8M0 conversions. The attention kernels must
use TMA, mbarriers and mma.sync, and keep their register budgets. Needs cuobjdump and
nvdisasm: `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

SHARED_LIMIT = 99 * 1024
LARGEST_TILE = 128 * 128 * 4  # dynamic shared memory, which the binary does not record
FORBIDDEN = {
    r"\b(LDL|STL)\b": "uses local memory",
    r"CALL\.ABS": "calls into the driver",
    r"\b(LDTM|STTM)\b|F2FP\S*\.RS\b": "needs TMEM or cvt.rs, which SM120 lacks",
}
# A kernel whose name matches must hold the instruction on Blackwell.
REQUIRED = {
    r"quantize_kernel.*Nvfp4ILb0": r"F2FP\S*E2M1",
    r"quantize_kernel.*Mxfp8": r"F2FP\S*\.E8\b",
}
# Two passes of two types at four head sizes. A static_assert holds their dynamic shared memory.
ATTENTION_KERNELS, ATTENTION_COUNT = r"sm120\d+(for|back)ward_kernel", 16
ATTENTION_TARGETS = r"90a|12\d[af]"
ATTENTION_REGISTERS = 168  # for each of 384 threads; the roles then share them out
ATTENTION_INSTRUCTIONS = ("UTMALDG", "SYNCS", "LDSM", "HMMA.16816.F32", "USETMAXREG")


def cuobjdump(*arguments: str) -> str:
    wheels = find_spec("nvidia")
    roots = (wheels.submodule_search_locations or []) if wheels else []
    folders = [str(folder) for root in roots for folder in Path(root).glob("*/bin")]
    path = os.pathsep.join([*folders, os.environ.get("PATH", "")])
    if not (shutil.which("nvdisasm", path=path) and (tool := shutil.which("cuobjdump", path=path))):
        sys.exit("error: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm")
    environment = os.environ | {"PATH": path}
    return subprocess.check_output([tool, *arguments], env=environment, text=True)


def attention_problems(kernels: list[tuple[str, str]], arch: str) -> Iterator[str]:
    found = [(name, code) for name, code in kernels if re.search(ATTENTION_KERNELS, name)]
    expected = ATTENTION_COUNT if re.fullmatch(ATTENTION_TARGETS, arch) else 0
    if len(found) != expected:
        yield f"there are {len(found)} attention kernels, not {expected}"
    for name, code in found:
        yield from (f"{name} lacks {word}" for word in ATTENTION_INSTRUCTIONS if word not in code)


def problems(library: str, arch: str) -> Iterator[str]:
    usage = cuobjdump("-res-usage", "-arch", f"sm_{arch}", library)
    for name, stack, shared in re.findall(r"Function (\S+):\s+.*STACK:(\d+) SHARED:(\d+)", usage):
        if int(stack) > 0:
            yield f"{name} has a stack of {stack} bytes"
        if int(shared) + LARGEST_TILE > SHARED_LIMIT:
            yield f"{name} needs more than 99 KB of shared memory"
    for name, registers in re.findall(r"Function (\S+):\s+REG:(\d+)", usage):
        if re.search(ATTENTION_KERNELS, name) and int(registers) != ATTENTION_REGISTERS:
            yield f"{name} starts with {registers} registers, so setmaxnreg would wait for ever"

    parts = re.split(r"Function : (\S+)", cuobjdump("-sass", "-arch", f"sm_{arch}", library))
    kernels = list(zip(parts[1::2], parts[2::2], strict=True))
    for name, code in kernels:
        yield from (f"{name} {why}" for found, why in FORBIDDEN.items() if re.search(found, code))
    yield from attention_problems(kernels, arch)
    for pattern, instruction in REQUIRED.items():
        casts = [(name, code) for name, code in kernels if re.search(pattern, name)]
        if not casts:
            yield f"no kernel matches {pattern}"
        if int(arch.rstrip("af")) >= 100:
            missing = [name for name, code in casts if not re.search(instruction, code)]
            yield from (f"{name} lacks {instruction}" for name in missing)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("--exactly", nargs="+", metavar="ARCH", help="the targets it must hold")
    options = parser.parse_args()
    archs = sorted(set(re.findall(r"\.sm_(\w+)\.cubin", cuobjdump("-lelf", options.library))))
    if not archs or (options.exactly and sorted(options.exactly) != archs):
        sys.exit(f"error: {options.library} holds code for {archs}; expected {options.exactly}")
    failed = False
    for arch in archs:
        found = list(problems(options.library, arch))
        print(f"sm_{arch}:", "\n  ".join(found) or "ok")
        failed = failed or bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
