// The kernels of one type and head size.
#pragma once

#include "fused_attn/row_passes.cuh"
#include "fused_attn/sm90/backward.cuh"
#include "fused_attn/sm90/forward.cuh"
#include "fused_attn/sm90/traits.h"

namespace te::attn::sm90 {

template <NVTEDType kDType, int kWidth>
Kernels built_kernels() {
  using T = std::conditional_t<kDType == kNVTEFloat16, F16, BF16>;
  Kernels kernels{kDType, kWidth, describe_forward<T, Forward<kWidth>>(), {}, {}, {}, {}};
  if constexpr (kWidth <= kWidestBackward) {
    constexpr int kQueries = Backward<kWidth>::kQueries;
    kernels.backward = describe_backward<T, Backward<kWidth>>();
    kernels.before_backward = before_backward_kernel<T, kWidth, kQueries>;
    kernels.after_backward = after_backward_kernel<T, kWidth, kQueries>;
    kernels.add_parts = add_parts_kernel<T, kWidth>;
  }
  return kernels;
}

}  // namespace te::attn::sm90
