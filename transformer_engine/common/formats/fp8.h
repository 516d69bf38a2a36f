// E4M3 and E5M2. Encoding rounds to nearest-even, saturates, and turns any NaN into 0x7F.
#pragma once

#include "formats/high_precision.h"

namespace te {

struct E4M3 {
  static constexpr int kMantissaBits = 3, kBias = 7, kMaxExponent = 8;
  static constexpr float kMax = 448.f;
  uint8_t code;
};

struct E5M2 {
  static constexpr int kMantissaBits = 2, kBias = 15, kMaxExponent = 15;
  static constexpr float kMax = 57344.f;
  uint8_t code;
};

#if TE_HAS_FP8_CVT
template <class E>
__device__ __forceinline__ uint32_t encode_fp8_pair(float low, float high) {
  return std::is_same_v<E, E4M3> ? ptx::to_e4m3x2(low, high) : ptx::to_e5m2x2(low, high);
}
#endif

template <class E>
TE_HOST_DEVICE uint8_t encode_fp8(float value) {
#if TE_HAS_FP8_CVT
  return static_cast<uint8_t>(encode_fp8_pair<E>(value, 0.f));
#else
  const uint32_t code = round_magnitude<E::kMantissaBits, E::kBias>(at_most(fabsf(value), E::kMax));
  return static_cast<uint8_t>(value != value ? 0x7Fu : code | (bits_of(value) >> 24 & 0x80u));
#endif
}

template <class E, int N>
TE_HOST_DEVICE Pack<uint32_t, N / 4> encode_fp8(const float (&values)[N]) {
#if TE_HAS_FP8_CVT
  Pack<uint32_t, N / 4> words;
  TE_UNROLL
  for (int i = 0; i < N; i += 4) {
    words.at[i / 4] = encode_fp8_pair<E>(values[i], values[i + 1]) |
                      encode_fp8_pair<E>(values[i + 2], values[i + 3]) << 16;
  }
  return words;
#else
  Pack<uint8_t, N> codes;
  TE_EACH_LANE
  for (int i = 0; i < N; ++i) codes.at[i] = encode_fp8<E>(values[i]);
  return bit_cast<Pack<uint32_t, N / 4> >(codes);
#endif
}

TE_HOST_DEVICE float widen(E5M2 value) {
  return widen(F16{static_cast<uint16_t>(value.code << 8)});
}

TE_HOST_DEVICE float widen(E4M3 value) {
#if TE_HAS_FP8_CVT
  return ptx::from_f16(static_cast<uint16_t>(ptx::e4m3x2_to_f16x2(value.code)));
#else
  const uint32_t magnitude = value.code & 0x7Fu;
  uint32_t bits = (magnitude << 20) + ((127 - E4M3::kBias) << 23);
  if (magnitude == 0x7Fu) bits = kNanBits;
  if (magnitude < 8) bits = bits_of(static_cast<int32_t>(magnitude) * 0x1p-9f);
  return float_of(bits | (value.code & 0x80u) << 24);
#endif
}

}  // namespace te
