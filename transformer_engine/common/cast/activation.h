// The activation functions and their slopes. Each lets a NaN through.
#pragma once

#include <transformer_engine/fusion.h>

#include "formats/bits.h"

namespace te {

TE_HOST_DEVICE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  constexpr float kLog2E = 1.442695041f;
  return ptx::reciprocal_approx(1.f + ptx::exp2_approx(-kLog2E * x));
#else
  return 1.f / (1.f + std::exp(-x));
#endif
}

struct Activation {
  NVTEActivationFunction function;
  bool gated, clamped;
  float limit, offset;
  float linear, cubic;  // all but the rectifiers are built on sigmoid(linear * x + cubic * x^3)

  static Activation from(const NVTEActivation& given) {
    // 1 + tanh(t) is 2 sigmoid(2t).
    constexpr float kGeluLinear = 2 * 0.7978845608f, kGeluCubic = kGeluLinear * 0.044715f;
    Activation made{
        given.function, given.gated != 0, given.limit != 0.f, given.limit, given.offset, 1.f, 0.f};
    if (given.function == kNVTESwish) made.linear = given.alpha;
    if (given.function == kNVTEGelu) {
      made.linear = kGeluLinear;
      made.cubic = kGeluCubic;
    }
    return made;
  }

  // Replaces each x by f(x), or by f'(x).
  template <bool kSlope, int N>
  TE_HOST_DEVICE void apply(float (&values)[N]) const {
    if (function == kNVTERelu || function == kNVTESquaredRelu) {
      const bool squared = function == kNVTESquaredRelu;
      TE_UNROLL
      for (float& x : values) {
        const float active = squared ? (kSlope ? 2.f * x : x * x) : (kSlope ? 1.f : x);
        x = x <= 0.f ? 0.f : active;
      }
      return;
    }
    const bool bare = function == kNVTESigmoid;
    TE_UNROLL
    for (float& x : values) {
      const float curve = cubic * x * x, s = sigmoid(x * (linear + curve));
      if constexpr (kSlope) {
        const float ds = s * (1.f - s) * (linear + 3.f * curve);
        x = bare ? ds : s + x * ds;
      } else {
        x = bare ? s : x * s;
      }
    }
  }

  template <bool kSlope, int N>
  TE_HOST_DEVICE void apply_to_gate(float (&values)[N]) const {
    bool cut[N] = {};
    if (clamped) {
      TE_UNROLL
      for (int i = 0; i < N; ++i) {
        cut[i] = values[i] > limit;
        if (cut[i]) values[i] = limit;
      }
    }
    apply<kSlope>(values);
    if (kSlope && clamped) {
      TE_UNROLL
      for (int i = 0; i < N; ++i) values[i] = cut[i] ? 0.f : values[i];
    }
  }

  // What multiplies f(gate), or its slope.
  template <bool kSlope, int N>
  TE_HOST_DEVICE void apply_to_up(float (&values)[N]) const {
    TE_UNROLL
    for (float& x : values) {
      const bool cut = clamped && fabsf(x) > limit;
      x = kSlope ? (cut ? 0.f : 1.f) : (cut ? copysignf(limit, x) : x) + offset;
    }
  }
};

}  // namespace te
