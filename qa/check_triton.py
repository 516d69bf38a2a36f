"""Compiles the Triton attention kernels for GPUs that we cannot run, and reads the result.

Every kernel must use the matrix units, load 16 bytes at a time, spill nothing and fit the GPU's
shared memory, which Triton itself checks only at launch. This needs neither a GPU nor ROCm.
"""

from __future__ import annotations

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton

from transformer_engine.pytorch.attention.backends.triton.compiler import build
from transformer_engine.pytorch.attention.backends.triton.tiles import tuning_for

SHARED_KB = {"gfx942": 64, "80": 99, "89": 99}
AMD_SPILLS = ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size")


def amd_problems(kernel: Any) -> Iterator[str]:
    code = kernel.asm["amdgcn"]
    for field in AMD_SPILLS:
        (count,) = re.findall(rf"\.{field}:\s+(\d+)", code)
        if int(count):
            yield f"has {field} {count}"
    if "v_mfma" not in code:
        yield "lacks MFMA"
    if "_load_dwordx4" not in code or re.search("(global|buffer)_load_u?short", code):
        yield "has narrow loads"


def nvidia_problems(kernel: Any) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(kernel.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", binary], text=True)
    (stack,) = re.findall(r"STACK:(\d+)", usage)
    if int(stack):
        yield f"has a stack of {stack} bytes"
    code = kernel.asm["ptx"]
    if not re.search(r"mma\.sync|wgmma", code):
        yield "lacks MMA"
    if "cp.async.cg" not in code or re.search(r"ld\.global\.b16", code):
        yield "has narrow loads"


def problems(target: str) -> Iterator[str]:
    arch = int(target) if target.isdigit() else target
    tuning = tuning_for(arch)
    assert tuning is not None
    # NVIDIA's code is the same for both but for names. AMD's rounds to BF16 in software.
    dtypes = [torch.bfloat16] if target.isdigit() else [torch.bfloat16, torch.float16]
    sparsities = [False] if target == "89" else [False, True]  # it has SM80's tiles and code
    for ((name, head_dim), tiles), dtype, sparse in itertools.product(
        tuning.tiles.items(), dtypes, sparsities
    ):
        kernel = build(name, arch, dtype, head_dim, tiles, sparse)
        found = list(nvidia_problems(kernel) if target.isdigit() else amd_problems(kernel))
        if kernel.metadata.shared > SHARED_KB[target] * 1024:
            found.append(f"needs {kernel.metadata.shared} bytes of shared memory")
        label = f"sparse {name}" if sparse else name
        yield from (f"{label} at head size {head_dim} in {dtype} {why}" for why in found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=SHARED_KB, default=list(SHARED_KB))
    failed = False
    for target in parser.parse_args().targets:
        found = list(problems(target))
        print(f"Triton {triton.__version__}, {target}:", "\n  ".join(found) or "ok")
        failed = failed or bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
