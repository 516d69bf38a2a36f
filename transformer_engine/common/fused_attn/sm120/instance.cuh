// The kernels of one type and head size.
#pragma once

#include "fused_attn/row_passes.cuh"
#include "fused_attn/sm120/backward.cuh"
#include "fused_attn/sm120/forward.cuh"

namespace te::attn::sm120 {

template <NVTEDType kDType, int kWidth>
Kernels built_kernels() {
  using T = std::conditional_t<kDType == kNVTEFloat16, F16, BF16>;
  constexpr int kQueries = Backward<kWidth>::kQueries;
  return {kDType,
          kWidth,
          describe_forward<T, Forward<kWidth>>(),
          describe_backward<T, Backward<kWidth>>(),
          before_backward_kernel<T, kWidth, kQueries>,
          after_backward_kernel<T, kWidth, kQueries>,
          add_parts_kernel<T, kWidth>,
          describe_forward<T, SparseForward<kWidth>>(),
          describe_backward<T, Sparse<Backward<kWidth>>>()};
}

}  // namespace te::attn::sm120
