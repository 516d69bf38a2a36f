// Searches five E4M3 scales for the one with the least squared error in a block of NVFP4.
//
// Each magnitude first moves to the middle of its cell, on a grid of 1/32 of the smallest scale's
// binade. The midpoints between E2M1 values lie on that grid under every scale, so this changes no
// rounding and leaves no tie. Errors are then exact in FP16, in which a GPU takes two at a time.
#pragma once

#include "cast/nvfp4.h"

#ifdef __CUDACC__
#include "ptx/pair_arithmetic.cuh"
#endif

namespace te {

constexpr uint32_t kLargestScaleCode = 0x7E;

// The scale with the least error shrinks values by 0.8% on average, which slows training. They are
// enlarged by as much before the search.
constexpr float kSearchGain = 1.f + 0x1p-7f;

// The smallest range x 2^n that is no less than an amax, unless that exceeds `largest`. The values
// that a block can take then stay the same while the amax drifts from step to step. Amaxes are
// given by their bits.
TE_HOST_DEVICE uint32_t round_amax_up(uint32_t amax, float range, float largest) {
  const uint32_t mantissa = bits_of(range) & 0x7FFFFFu;
  const uint32_t rounded = ((amax + (0x7FFFFFu - mantissa)) & kInfinityBits) | mantissa;
  return amax > 0 && amax < rounded && rounded <= bits_of(largest) ? rounded : amax;
}

struct EncodedStrip {
  Pack<uint32_t, 2> codes;
  uint8_t scale;
};

TE_HOST_DEVICE float scale_of_code(uint32_t code) {
  return widen(E4M3{static_cast<uint8_t>(code)});
}

// The code of the smallest scale above a magnitude, or that of the largest scale.
TE_HOST_DEVICE uint32_t scale_code_above(float magnitude) {
  const uint32_t nearest = encode_fp8<E4M3>(magnitude);
  const uint32_t above = nearest + (scale_of_code(nearest) <= magnitude);
  return above < kLargestScaleCode ? above : kLargestScaleCode;
}

// A strip's magnitudes in cells. A scale is given in binades, and takes them below 7. Squared
// errors are added in FP16: those of elements 0-3 and 8-11 in order, those of the others, and the
// two sums.
class StripInCells {
 public:
#ifdef __CUDA_ARCH__
  // `factor` takes a magnitude to sixteenths of the binade. NaN counts as 0.
  __device__ __forceinline__ StripInCells(const Strip& strip, float factor) {
    const auto cell = [&](int i) {
      return bits_of(__fadd_rz(saturate(multiply(fabsf(strip[i]), factor)), 0x1p13f));
    };
    TE_UNROLL
    for (int word = 0; word < kWords; ++word) {
      const int i = word / 4 * 8 + word % 4;
      tiny_[word] = __byte_perm(cell(i), cell(i + 4), 0x5410) | 0x00010001u;
      eighths_[word] = ptx::multiply_f16x2(tiny_[word], 0x78007800u);  // 2^15
    }
  }

  // Returns the error's bits in the high half of a word, and zeros in the low.
  __device__ __forceinline__ uint32_t error_under(float scale) const {
    const uint32_t multiplier = multiplier_for(scale);
    const uint32_t step = ptx::to_f16x2(scale * -2048.f, scale * -2048.f);
    uint32_t sums = 0;
    TE_UNROLL
    for (int word = 0; word < kWords; ++word) {
      const uint32_t errors = ptx::fma_f16x2(rounded(word, multiplier), step, eighths_[word]);
      sums = ptx::fma_f16x2(errors, errors, sums);
    }
    return ptx::add_f16x2(sums, ptx::repeat_half(sums, 0)) & 0xFFFF0000u;
  }

  __device__ __forceinline__ Pack<uint32_t, 2> codes_under(float scale) const {
    const uint32_t multiplier = multiplier_for(scale);
    Pack<uint32_t, 2> codes{};
    TE_UNROLL
    for (int word = 0; word < kWords; ++word) {
      codes.at[word / 4] += rounded(word, multiplier) >> 9 << 4 * (word % 4);
    }
    return codes;
  }

 private:
  static constexpr int kWords = kStrip / 2;

  static __device__ __forceinline__ uint32_t multiplier_for(float scale) {
    const float multiplier = ptx::reciprocal_approx(scale) * 16.f;
    return ptx::to_f16x2(multiplier, multiplier);
  }

  // E2M1 values times 2^-14. There FP16's subnormals and its first binades lie as E2M1's do, so
  // rounding is an addition and a mask, which leave the code in bits 9 to 11.
  __device__ __forceinline__ uint32_t rounded(int word, uint32_t multiplier) const {
    return (ptx::multiply_f16x2(tiny_[word], multiplier) + 0x01000100u) & 0x0E000E00u;
  }

  uint32_t tiny_[kWords], eighths_[kWords];  // pairs of magnitudes, times 2^-18 and over 8
#else
  StripInCells(const Strip& strip, float factor) {
    TE_EACH_LANE
    for (int i = 0; i < kStrip; ++i) {
      const auto cell = static_cast<int32_t>(saturate(fabsf(strip[i]) * factor) * 1024.f);
      magnitudes_[i] = static_cast<float>(cell | 1) / 64.f;
    }
  }

  uint32_t error_under(float scale) const {
    Strip errors;
    TE_EACH_LANE
    for (int i = 0; i < kStrip; ++i) {
      const float scaled = magnitudes_[i] * (1.f / scale);
      const float anchor = float_of(bits_of(scaled < 1.f ? 1.f : scaled) & kInfinityBits) * 0x1p22f;
      errors[i] = magnitudes_[i] - ((scaled + anchor) - anchor) * scale;
    }
    float sums[2] = {};
    for (int i = 0; i < kStrip; ++i)
      sums[i / 4 % 2] = to_f16(sums[i / 4 % 2] + errors[i] * errors[i]);
    return bits_of(to_f16(sums[0] + sums[1]));
  }

  Pack<uint32_t, 2> codes_under(float scale) const {
    Strip scaled;
    for (int i = 0; i < kStrip; ++i) scaled[i] = magnitudes_[i] * (1.f / scale);
    return {{encode_e2m1(scaled), encode_e2m1(scaled + 8)}};
  }

 private:
  // These sums never leave FP16's normal range.
  static float to_f16(float sum) {
    return float_of((bits_of(sum) + 0xFFFu + (bits_of(sum) >> 13 & 1)) & ~0x1FFFu);
  }

  Strip magnitudes_;
#endif
};

// Encodes a strip under the best of the scales from `first` on, which takes its amax below 7. Of
// equally good ones it is the smallest. `global` takes values to the scales' range.
TE_HOST_DEVICE EncodedStrip encode_with_best_scale(const Strip& strip, uint32_t first,
                                                   float global) {
  const float per_binade = float_of(0x7F000000u - (bits_of(scale_of_code(first)) & kInfinityBits));
  const StripInCells cells(strip, at_most(multiply(global, per_binade * 0x1p-4f), kFloatMax));

  // Three scales take the amax to about 6, and two to about 4. On Gaussian values they come within
  // 2% of the error that the best of all scales gives.
  constexpr uint32_t kOffsets[] = {0, 1, 2, 5, 6};
  uint32_t best = ~0u;  // an error, with a code in its last byte
  TE_UNROLL
  for (const uint32_t offset : kOffsets) {
    const uint32_t code = first + offset < kLargestScaleCode ? first + offset : kLargestScaleCode;
    const uint32_t own = cells.error_under(scale_of_code(code) * per_binade) | code;
    best = own < best ? own : best;
  }

  EncodedStrip encoded{cells.codes_under(scale_of_code(best) * per_binade),
                       static_cast<uint8_t>(best)};
  TE_UNROLL
  for (int word = 0; word < 2; ++word) {  // a zero takes no sign
    encoded.codes.at[word] |= e2m1_signs(strip + 8 * word) & (encoded.codes.at[word] + 0x77777777u);
  }
  return encoded;
}

}  // namespace te
