// Moves a copy from one layout to another without going back to high precision.
#pragma once

#include "runtime/gpu.h"
#include "runtime/tensor.h"

namespace te {

// Plain scales to the GEMM layout's, with zero padding whatever the source's padding holds.
void swizzle_scales(const Copy& source, const Copy& target, const Queue& queue);

// Block FP8's scales, which must be powers of two, as those of MXFP8 in the GEMM layout. Per-tensor
// FP8 gets block scales of 1.
void spread_scales(const Copy& source, const Copy& target, const Queue& queue);

// Plain data to the GEMM layout's: padded, and transposed if it was stored across.
void pad_data(const Copy& source, const Copy& target, const Queue& queue);

// MXFP8 in the plain or GEMM layout to the folded one.
void fold(const Copy& source, const Copy& target, const Queue& queue);

}  // namespace te
