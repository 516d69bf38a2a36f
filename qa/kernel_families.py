"""What the machine code of each family of kernels must be, on each target."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qa.machine_code import Kernel

EVERY, HOPPER, SM12X, BLACKWELL = r".*", r"90a", r"12\d[af]", r"1\d\d[af]"
# Each of 384 threads starts with these, and the roles share them out with setmaxnreg. With fewer,
# a role would wait for ever.
ROLE_REGISTERS = 168
SHARED_LIMIT = 99 * 1024
LARGEST_CAST_TILE = 128 * 128 * 4  # attention's dynamic memory is held by static_asserts


class Family(NamedTuple):
    title: str
    kernels: str  # a pattern in their mangled names
    targets: str
    fewest: int
    instructions: tuple[str, ...] = ()  # patterns of opcodes, all of which each kernel holds
    may_spill: bool = False


_MMA = r"HMMA\.16816\.F32"
_ROLES = ("USETMAXREG", "SYNCS")
_TMA_MMA = (*_ROLES, "UTMALDG", "LDSM", _MMA)
_PASS = r"\d+(for|back)ward_kernel"
FAMILIES = (
    Family("SM120 attention", rf"sm120{_PASS}(?!.*Sparse)", f"{SM12X}|{HOPPER}", 16, _TMA_MMA),
    Family("SM120 sparse attention", rf"sm120{_PASS}.*Sparse", f"{SM12X}|{HOPPER}", 16, _TMA_MMA),
    Family("SM90 attention", rf"sm90{_PASS}", HOPPER, 18, (*_ROLES, "UTMALDG", "HGMMA")),
    Family("SM90 FP8 attention", rf"3fp8{_PASS}", HOPPER, 4, (*_ROLES, "UBLKCP", r"QGMMA.*E4M3")),
    Family(
        "SM120 NVFP4 attention",
        rf"5nvfp4{_PASS}",
        SM12X,
        8,
        (*_ROLES, "UBLKCP", r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.UE4M3\.4X"),
    ),
    Family("NVFP4 attention's weights", rf"5nvfp4{_PASS}.*Lb1", SM12X, 4, (r"F2FP.*E2M1",)),
    Family("NVFP4 attention's casts", r"5nvfp4\d+quantize_tiles", SM12X, 4, (r"F2FP.*E2M1",)),
    # Software stands in for SM120's instructions there, to test the kernels and not for speed.
    Family("NVFP4 attention's twin", r"4attn5nvfp4", HOPPER, 16, may_spill=True),
    Family("decoding", r"6decode\d+decode_kernel", EVERY, 10, ("LDGSTS", "LDSM", _MMA)),
    Family("weight-only products", r"weight_only_kernel", EVERY, 20, ("LDGSTS", _MMA)),
    Family("MXFP8's outliers", r"add_outliers_kernel", EVERY, 3, (_MMA,)),
    Family("block selection", r"top_k\d+score_kernel", EVERY, 6, (_MMA,)),
    Family("casts", r"2te\d+(quantize|reduce)_kernel", EVERY, 30, ("LDGSTS",)),
    Family("MXFP8 casts", r"quantize_kernel.*Mxfp8", BLACKWELL, 3, (r"F2FP.*\.E8\b",)),
    Family("NVFP4 casts", r"quantize_kernel.*Nvfp4ILb0", BLACKWELL, 3, (r"F2FP.*E2M1",)),
)
FORBIDDEN = {
    r"CALL\.ABS": "calls into the driver",
    r"LDTM|STTM|F2FP.*\.RS\b": "needs TMEM or cvt.rs, which SM120 lacks",
}


def _expected_on(target: str) -> list[Family]:
    return [family for family in FAMILIES if re.fullmatch(family.targets, target)]


def _families_of(kernel: Kernel, target: str) -> list[Family]:
    return [family for family in _expected_on(target) if re.search(family.kernels, kernel.name)]


def _kernel_problems(kernel: Kernel, target: str) -> Iterator[str]:
    if kernel.shared_bytes + LARGEST_CAST_TILE > SHARED_LIMIT:
        yield f"has {kernel.shared_bytes} bytes of static shared memory, too many beside a tile"
    if kernel.holds("USETMAXREG") and kernel.registers != ROLE_REGISTERS:
        yield f"starts with {kernel.registers} registers, not {ROLE_REGISTERS}"
    yield from (why for pattern, why in FORBIDDEN.items() if kernel.holds(pattern))
    for family in _families_of(kernel, target):
        yield from (
            f"lacks {pattern}" for pattern in family.instructions if not kernel.holds(pattern)
        )


def problems(kernels: Sequence[Kernel], target: str) -> Iterator[str]:
    """What is wrong with a library's kernels for one target."""
    for family in _expected_on(target):
        count = sum(bool(re.search(family.kernels, kernel.name)) for kernel in kernels)
        if count < family.fewest:
            yield f"{family.title}: only {count} of {family.fewest} kernels"
    for kernel in kernels:
        yield from (f"{kernel.name} {why}" for why in _kernel_problems(kernel, target))


def spills(kernels: Sequence[Kernel], target: str) -> Iterator[str]:
    """These cost only speed, and come and go with the compiler's release."""
    for kernel in kernels:
        excused = any(family.may_spill for family in _families_of(kernel, target))
        if (kernel.stack_bytes or kernel.holds("LDL|STL")) and not excused:
            yield f"{kernel.name} uses local memory, with a stack of {kernel.stack_bytes} bytes"
