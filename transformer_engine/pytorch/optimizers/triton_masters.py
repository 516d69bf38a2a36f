"""Copies into FP32 masters the values of 16-bit weights that are not those masters, rounded.

`table` is int64 [tensors, 4]: a weight's address, its master's, their number of values, and 1 for
BF16 or 0 for FP16. Both are contiguous. The grid is (tensors, PROGRAMS), and a tensor's programs
take its blocks in turn. Every value is read, and only the changed ones are written.
"""

import triton
import triton.language as tl

PROGRAMS = 1024  # enough for one large tensor, such as an embedding, to fill the GPU
BLOCK = tl.constexpr(2048)


@triton.jit
def adopt_changes(table: tl.tensor) -> None:
    row = table + 4 * tl.program_id(0)
    weight = tl.load(row).to(tl.pointer_type(tl.int16))
    master = tl.load(row + 1).to(tl.pointer_type(tl.float32))
    count = tl.load(row + 2)
    is_bf16 = tl.load(row + 3) != 0
    start = tl.program_id(1).to(tl.int64) * BLOCK
    while start < count:
        at = start + tl.arange(0, BLOCK)
        inside = at < count
        held = tl.load(weight + at, mask=inside, other=0)
        exact = tl.load(master + at, mask=inside, other=0.0)
        if is_bf16:
            bits = exact.to(tl.int32, bitcast=True)
            rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)  # to nearest even
            value = (held.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        else:
            rounded = exact.to(tl.float16).to(tl.int16, bitcast=True)
            value = held.to(tl.float16, bitcast=True).to(tl.float32)
        tl.store(master + at, value, mask=inside & (rounded != held))
        start += tl.num_programs(1) * BLOCK
