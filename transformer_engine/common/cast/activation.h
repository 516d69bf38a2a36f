// The activation functions and their derivatives. Each propagates NaN.
//
// A fused cast is bound by these instructions as much as by memory, so each case has its own loop.
#pragma once

#include <transformer_engine/fusion.h>

#include "formats/bits.h"

namespace te {

// 1 / (1 + exp(-rate * x))
TE_HOST_DEVICE float sigmoid(float x, float rate = 1.f) {
#ifdef __CUDA_ARCH__
  constexpr float kLog2E = 1.442695041f;
  return ptx::reciprocal_approx(1.f + ptx::exp2_approx(x * (-kLog2E * rate)));
#else
  return 1.f / (1.f + std::exp(-rate * x));
#endif
}

template <int N, class Function>
TE_HOST_DEVICE void replace_each(float (&values)[N], const Function& function) {
  TE_UNROLL
  for (float& value : values) value = function(value);
}

struct Activation : NVTEActivation {
  // Replaces each x by f(x), or by f'(x).
  template <bool kSlope, int N>
  TE_HOST_DEVICE void apply(float (&values)[N]) const {
    if (function == kNVTESwish) {
      replace_each(values, [&](float x) {
        const float s = sigmoid(x, alpha);
        return kSlope ? s + x * s * (alpha - alpha * s) : x * s;
      });
    } else if (function == kNVTEGelu) {
      // 1 + tanh(t) is 2 sigmoid(2t).
      constexpr float kRate = 2 * 0.7978845608f, kCubic = 0.044715f;
      replace_each(values, [](float x) {
        const float s = sigmoid(x * (1.f + kCubic * (x * x)), kRate);
        return kSlope ? s + x * s * (1.f - s) * (kRate + 3 * kRate * kCubic * (x * x)) : x * s;
      });
    } else if (function == kNVTESigmoid) {
      replace_each(values, [](float x) {
        const float s = sigmoid(x);
        return kSlope ? s * (1.f - s) : s;
      });
    } else if (function == kNVTERelu) {
      replace_each(values, [](float x) { return x <= 0.f ? 0.f : kSlope ? 1.f : x; });
    } else {
      replace_each(values, [](float x) { return x <= 0.f ? 0.f : kSlope ? 2.f * x : x * x; });
    }
  }

  TE_HOST_DEVICE bool is_clamped() const { return limit != 0.f; }

  template <int N>
  TE_HOST_DEVICE void clamp_gate(float (&gate)[N]) const {
    if (is_clamped()) replace_each(gate, [&](float x) { return x > limit ? limit : x; });
  }

  // Clamps and offsets `up`, giving the factor that multiplies f(gate).
  template <int N>
  TE_HOST_DEVICE void clamp_up(float (&up)[N]) const {
    if (!is_clamped() && offset == 0.f) return;
    const float bound = is_clamped() ? limit : float_of(kInfinityBits);
    replace_each(up,
                 [&](float x) { return (fabsf(x) > bound ? copysignf(bound, x) : x) + offset; });
  }

  // Zeroes dy where the forward pass clamped its input.
  template <int N>
  TE_HOST_DEVICE void stop_at_clamp(float (&dy)[N], const float (&input)[N], bool is_gate) const {
    if (!is_clamped()) return;
    const float floor = is_gate ? -float_of(kInfinityBits) : -limit;
    TE_UNROLL
    for (int i = 0; i < N; ++i) dy[i] *= input[i] > limit || input[i] < floor ? 0.f : 1.f;
  }
};

}  // namespace te
