"""Copies into FP32 masters the values of 16-bit weights that are not those masters, rounded.

`table` is int64 [tensors, 4]: a weight's address, its master's, their number of values, and 1 for
BF16 or 0 for FP16. Both are contiguous. The grid is (tensors, PROGRAMS), and a tensor's programs
take its chunks in turn. Unless `exhaustive` is set, a program leaves a chunk whose first block is
unchanged, so it reads 1/64 of a weight that nobody wrote to.
"""

import triton
import triton.language as tl

PROGRAMS = 256
BLOCK = tl.constexpr(1024)
CHUNK = tl.constexpr(65536)


@triton.jit
def adopt_block(
    weight: tl.tensor, master: tl.tensor, start: tl.tensor, count: tl.tensor, is_bf16: tl.tensor
) -> tl.tensor:
    """Returns how many values had changed."""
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
    changed = inside & (rounded != held)
    tl.store(master + at, value, mask=changed)
    return tl.sum(changed.to(tl.int32))


@triton.jit(do_not_specialize=["exhaustive"])  # so that a graph capture compiles nothing new
def adopt_changes(table: tl.tensor, exhaustive: tl.int32) -> None:
    row = table + 4 * tl.program_id(0)
    weight = tl.load(row).to(tl.pointer_type(tl.int16))
    master = tl.load(row + 1).to(tl.pointer_type(tl.float32))
    count = tl.load(row + 2)
    is_bf16 = tl.load(row + 3) != 0
    chunk = tl.program_id(1).to(tl.int64) * CHUNK
    while chunk < count:
        if adopt_block(weight, master, chunk, count, is_bf16) + exhaustive > 0:
            start = chunk + BLOCK
            while start < tl.minimum(chunk + CHUNK, count):
                adopt_block(weight, master, start, count, is_bf16)
                start += BLOCK
        chunk += tl.num_programs(1) * CHUNK
