// Moves a copy from one layout to another without going back to high precision.
#pragma once

#include "runtime/gpu.h"
#include "runtime/tensor.h"

namespace te {

// Swizzles plain scales into the GEMM layout. The padding becomes zero, whatever the source's
// holds.
void swizzle_scales(const Copy& source, const Copy& target, const Queue& queue);

// Writes block FP8's scales, which must be powers of two, as MXFP8 scales in the GEMM layout.
// Per-tensor FP8 gets block scales of 1.
void spread_scales(const Copy& source, const Copy& target, const Queue& queue);

// Copies plain data into the GEMM layout: padded, and transposed if it was stored across.
void pad_data(const Copy& source, const Copy& target, const Queue& queue);

// Converts MXFP8 from the plain or GEMM layout to the folded layout.
void fold(const Copy& source, const Copy& target, const Queue& queue);

}  // namespace te
