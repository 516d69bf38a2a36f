// The kernels of one type and head size.
#pragma once

#include "fused_attn/nvfp4/forward.cuh"
#include "fused_attn/nvfp4/quantize.cuh"
#include "fused_attn/nvfp4/smooth.cuh"

namespace te::attn::nvfp4 {

template <NVTEDType kDType, int kWidth>
Kernels built_kernels() {
  using T = std::conditional_t<kDType == kNVTEFloat16, F16, BF16>;
  return {kDType,
          kWidth,
          sizeof(CodeTile<kWidth>),
          smooth_kernel<T, kWidth>,
          quantize_tiles_kernel<T, kWidth>,
          {describe_forward<T, kWidth, false>(), describe_forward<T, kWidth, true>()}};
}

}  // namespace te::attn::nvfp4
