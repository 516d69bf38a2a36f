// Integer and single-rounding float operations that mean the same on the host and on a GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "ptx/math.h"
#include "runtime/platform.h"

namespace te {

constexpr float kFloatMax = 3.402823466e+38f;
constexpr uint32_t kInfinityBits = 0x7F800000u;
constexpr uint32_t kNanBits = 0x7FFFFFFFu;
constexpr uint32_t kMagnitudeMask = 0x7FFFFFFFu;

TE_HOST_DEVICE constexpr int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }
TE_HOST_DEVICE constexpr int64_t round_up(int64_t n, int64_t m) { return ceil_div(n, m) * m; }

inline bool is_aligned(const void* pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

template <class To, class From>
TE_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

TE_HOST_DEVICE uint32_t bits_of(float value) { return bit_cast<uint32_t>(value); }
TE_HOST_DEVICE float float_of(uint32_t bits) { return bit_cast<float>(bits); }

// A multiplication that is never contracted into an FMA. The host is built with contraction off.
TE_HOST_DEVICE float multiply(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// The smaller of the two; `limit` if `value` is NaN.
TE_HOST_DEVICE float at_most(float value, float limit) {
#ifdef __CUDA_ARCH__
  return fminf(value, limit);
#else
  return value < limit ? value : limit;
#endif
}

// The largest magnitude. NaNs are skipped, or give kNanBits if kKeepNan.
template <bool kKeepNan = false, int N>
TE_HOST_DEVICE float amax_of(const float (&values)[N]) {
#ifdef __CUDA_ARCH__
  float amax = 0.f;
  TE_UNROLL
  for (int i = 0; i < N; ++i) {
    amax = kKeepNan ? ptx::max_nan(amax, fabsf(values[i])) : fmaxf(amax, fabsf(values[i]));
  }
  return amax;
#else
  // Magnitudes order as their bits do, and compilers vectorize an integer maximum.
  int32_t amax = 0;
  TE_EACH_LANE
  for (int i = 0; i < N; ++i) {
    int32_t magnitude = bits_of(values[i]) & kMagnitudeMask;
    if (magnitude > static_cast<int32_t>(kInfinityBits)) magnitude = kKeepNan ? kNanBits : 0;
    amax = magnitude > amax ? magnitude : amax;
  }
  return float_of(amax);
#endif
}

// N values that move as one access on a GPU, where the address must be aligned to match.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];

  static TE_HOST_DEVICE Pack load(const void* from) {
#ifdef __CUDA_ARCH__
    return *static_cast<const Pack*>(from);
#else
    Pack pack;
    memcpy(&pack, from, sizeof(Pack));
    return pack;
#endif
  }

  TE_HOST_DEVICE void store(void* to) const {
#ifdef __CUDA_ARCH__
    *static_cast<Pack*>(to) = *this;
#else
    memcpy(to, this, sizeof(Pack));
#endif
  }
};

}  // namespace te
