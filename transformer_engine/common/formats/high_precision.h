// The high-precision types: FP32, FP16 and BF16. `widen` converts to FP32. `narrow` converts from
// it, rounding to nearest-even and overflowing to infinity.
#pragma once

#include <type_traits>

#include "formats/bits.h"

namespace te {

struct BF16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};

TE_HOST_DEVICE float widen(float value) { return value; }
TE_HOST_DEVICE float widen(BF16 value) { return float_of(uint32_t{value.bits} << 16); }

TE_HOST_DEVICE float widen(F16 value) {
#ifdef __CUDA_ARCH__
  return ptx::from_f16(value.bits);
#else
  const uint32_t magnitude = value.bits & 0x7FFFu;
  uint32_t bits = (magnitude << 13) + ((127 - 15) << 23);
  if (magnitude >= 0x7C00u) bits |= kInfinityBits;
  if (magnitude < 0x0400u) bits = bits_of(static_cast<int32_t>(magnitude) * 0x1p-24f);
  return float_of(bits | (value.bits & 0x8000u) << 16);
#endif
}

// The code nearest to a magnitude, ties to even, in a format with no upper limit.
template <int kMantissaBits, int kBias>
TE_HOST_DEVICE uint32_t round_magnitude(float magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kMinNormal = (128 - kBias) << 23;
  // Adding this number rounds to the format's subnormal step, which is FP32's last place there.
  constexpr uint32_t kAnchor = kMinNormal + (kDropped << 23);
  const uint32_t bits = bits_of(magnitude);
  const uint32_t nudge = (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  const uint32_t normal = (bits - ((127 - kBias) << 23) + nudge) >> kDropped;
  const uint32_t subnormal = bits_of(magnitude + float_of(kAnchor)) - kAnchor;
  return bits < kMinNormal ? subnormal : normal;
}

template <class T>
TE_HOST_DEVICE T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    constexpr bool kIsBf16 = std::is_same_v<T, BF16>;
#ifdef __CUDA_ARCH__
    return {
        static_cast<uint16_t>(kIsBf16 ? ptx::to_bf16x2(value, 0.f) : ptx::to_f16x2(value, 0.f))};
#else
    const uint32_t bits = bits_of(value);
    const uint32_t code =
        kIsBf16 ? (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16
                : round_magnitude<10, 15>(at_most(fabsf(value), 65536.f)) | (bits >> 16 & 0x8000u);
    return {static_cast<uint16_t>(value != value ? 0x7FFFu : code)};
#endif
  }
}

// Unpacks words of T into FP32 values.
template <class T, int kWords>
TE_HOST_DEVICE void widen_words(const Pack<uint32_t, kWords>& words, float* values) {
  TE_EACH_LANE
  for (int i = 0; i < kWords; ++i) {
    const uint32_t word = words.at[i];
    if constexpr (std::is_same_v<T, float>) {
      values[i] = float_of(word);
    } else if constexpr (std::is_same_v<T, BF16>) {
      values[2 * i] = float_of(word << 16);
      values[2 * i + 1] = float_of(word & 0xFFFF0000u);
    } else {
      values[2 * i] = widen(F16{static_cast<uint16_t>(word)});
      values[2 * i + 1] = widen(F16{static_cast<uint16_t>(word >> 16)});
    }
  }
}

// Rounds N values to T, and packs them into words.
template <class T, int N>
TE_HOST_DEVICE Pack<uint32_t, N * sizeof(T) / 4> narrow_words(const float (&values)[N]) {
  using Words = Pack<uint32_t, N * sizeof(T) / 4>;
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 2) {
    Words words;
    TE_UNROLL
    for (int i = 0; i < N; i += 2) {
      words.at[i / 2] = std::is_same_v<T, BF16> ? ptx::to_bf16x2(values[i], values[i + 1])
                                                : ptx::to_f16x2(values[i], values[i + 1]);
    }
    return words;
  } else
#endif
  {
    Pack<T, N> narrowed;
    TE_EACH_LANE
    for (int i = 0; i < N; ++i) narrowed.at[i] = narrow<T>(values[i]);
    return bit_cast<Words>(narrowed);
  }
}

// Loads N consecutive values of T as FP32. For N > 1 this is one vector access, which must be
// aligned.
template <class T, int N>
TE_HOST_DEVICE void load_run(const T* from, float (&values)[N]) {
  if constexpr (N == 1) {
    values[0] = widen(*from);
  } else {
    widen_words<T>(Pack<uint32_t, N * sizeof(T) / 4>::load(from), values);
  }
}

template <class T, int N>
TE_HOST_DEVICE void store_run(T* to, const float (&values)[N]) {
  if constexpr (N == 1) {
    *to = narrow<T>(values[0]);
  } else {
    narrow_words<T>(values).store(to);
  }
}

}  // namespace te
