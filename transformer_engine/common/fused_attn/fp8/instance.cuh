// The kernels of one type and head size.
#pragma once

#include "fused_attn/fp8/forward.cuh"
#include "fused_attn/fp8/quantize.cuh"

namespace te::attn::fp8 {

template <NVTEDType kDType, int kWidth>
Kernels built_kernels() {
  using T = std::conditional_t<kDType == kNVTEFloat16, F16, BF16>;
  constexpr int kSharedBytes = sizeof(typename ForwardBlock<T, kWidth>::Shared);
  return {kDType,
          kWidth,
          average_kernel<T, kWidth>,
          quantize_tiles_kernel<T, kWidth>,
          {forward_kernel<T, kWidth>, kSharedBytes, kTokens, kTokens}};
}

}  // namespace te::attn::fp8
