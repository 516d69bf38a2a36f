"""Reads the machine code of a built core, which is how GPUs that we cannot run are checked.

Each family of kernels in kernel_families.py must be complete and hold its instructions, and no
kernel may spill or call into the driver. Needs
`pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qa import kernel_families, machine_code
from qa.kernel_families import FAMILIES, TILE_TEST_FAMILIES


def problems(library: Path, expected: Sequence[str] | None, *, may_spill: bool) -> Iterator[str]:
    """Prints what each target holds. `expected` names the targets, if they are to be checked."""
    cubins = machine_code.cubins(library)
    for target, count in cubins.items():
        print(f"sm_{target}: {count} cubins", flush=True)
    if not cubins or (expected and set(expected) != set(cubins)):
        held, wanted = " ".join(cubins) or "no GPU", " ".join(expected or ["some"])
        yield f"{library.name} holds code for {held}; expected {wanted}"
        return
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        read = pool.map(lambda target: machine_code.kernels(library, target), cubins)
        kernels = dict(zip(cubins, read, strict=True))

    # Whatever SM80 runs is written for every GPU.
    portable = {kernel.name for kernel in kernels.get("80", [])}
    for target, own in kernels.items():
        missing = sorted(portable - {kernel.name for kernel in own})
        yield from (f"sm_{target}: {name} is missing" for name in missing)
        yield from (
            f"sm_{target}: {why}" for why in kernel_families.problems(own, target, FAMILIES)
        )
        for spill in kernel_families.spills(own, target, FAMILIES):
            if may_spill:
                print(f"note: sm_{target}: {spill}")
            else:
                yield f"sm_{target}: {spill}"


def tile_test_problems(program: Path) -> Iterator[str]:
    """Checks the SM90 GEMMs that test the tile layer: FP8 operands must give the FP8 MMA."""
    kernels = [
        kernel for kernel in machine_code.kernels(program, "90a") if "tile_gemm" in kernel.name
    ]
    yield from kernel_families.problems(kernels, "90a", TILE_TEST_FAMILIES)
    yield from kernel_families.spills(kernels, "90a", TILE_TEST_FAMILIES)


def conclude(file: Path, found: Sequence[str]) -> int:
    print(*found, f"{file.name}: {'refused' if found else 'ok'}", sep="\n")
    return int(bool(found))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("--exactly", nargs="+", metavar="ARCH", help="the targets it must hold")
    parser.add_argument("--tile-tests", type=Path, metavar="PROGRAM", help="test_core, with SM90")
    options = parser.parse_args()
    if not options.library.is_file():
        parser.error(f"{options.library} is not a file")
    found = list(problems(options.library, options.exactly, may_spill=False))
    if options.tile_tests:
        found += tile_test_problems(options.tile_tests)
    return conclude(options.library, found)


if __name__ == "__main__":
    sys.exit(main())
