// The GPU's form of nvfp4_rotation.h. A thread holds the same strip of two neighbouring lines, as
// pairs of BF16 values, and eight neighbouring lanes hold the two runs.
#pragma once

#include "cast/nvfp4_rotation.h"
#include "cast/tile.cuh"

namespace te {

using StripPair = uint32_t[kStrip];  // the first line is in the low halves

// Loads this lane's strip of a tile's even line and of the next one.
template <class T, bool kColumnwise>
__device__ __forceinline__ void load_strip_pair(uint32_t line, StripPair& pairs) {
  constexpr int kPerChunk = Tile<T>::kPerChunk;
  if constexpr (kColumnwise) {
    const uint8_t* top =
        Tile<T>::chunk(own_strip() * kStrip, line / kPerChunk) + line % kPerChunk * sizeof(T);
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      const auto words = Pack<uint32_t, sizeof(T) / 2>::load(top + i * kTile * sizeof(T));
      float both[2];
      widen_words<T>(words, both);
      pairs[i] = std::is_same_v<T, BF16> ? words.at[0] : narrow_words<BF16>(both).at[0];
    }
  } else {
#pragma unroll
    for (int first = 0; first < kStrip; first += kPerChunk) {
      const uint32_t index = (own_strip() * kStrip + first) / kPerChunk;
      float values[2][kPerChunk];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        widen_words<T>(Pack<uint32_t, 4>::load(Tile<T>::chunk(line + side, index)), values[side]);
      }
#pragma unroll
      for (int i = 0; i < kPerChunk; ++i) {
        const float both[2] = {values[0][i], values[1][i]};
        pairs[first + i] = std::is_same_v<T, BF16>
                               ? __byte_perm(bits_of(both[0]), bits_of(both[1]), 0x7632)
                               : narrow_words<BF16>(both).at[0];
      }
    }
  }
}

#ifdef __CUDA_ARCH__
class StripPairEncoder {
 public:
  __device__ __forceinline__ StripPairEncoder(const RotatedScales& scales, uint32_t signs)
      : scales_(scales) {
    const uint32_t factor = pair_of(scales_.factor, scales_.factor);
#pragma unroll
    for (int i = 0; i < kStrip / 2; ++i) {
      factors_[i] = factor | ((signs >> 2 * i & 3) * 0x40008000u & 0x80008000u);
    }
    tiny_rest_ = pair_of(scales_.rest * 0x1p-126f, scales_.rest * 0x1p-126f);
  }

  __device__ __forceinline__ void encode(StripPair& pairs, const uint32_t (&random)[2],
                                         EncodedStrip (&out)[2]) const {
    rotate(pairs);
    uint32_t amax = 0;
#pragma unroll
    for (const uint32_t pair : pairs) amax = ptx::max_bf16x2(amax, ptx::abs_bf16x2(pair));
    const float amaxes[2] = {half_of(amax, 0), half_of(amax, 1)};
    const float scales[2] = {scales_.first_scale(amaxes[0]), scales_.first_scale(amaxes[1])};
    const uint32_t multipliers = ptx::multiply_bf16x2(
        pair_of(ptx::reciprocal_approx(scales[0]), ptx::reciprocal_approx(scales[1])), tiny_rest_);

    StripPair squares, products;
    uint32_t nibbles[kStrip / 4] = {};  // four codes of each line
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      // E2M1 values times 2^-126. There BF16's subnormals and its first binades lie as E2M1's do,
      // so rounding is an addition and a mask, which leave the code's magnitude in bits 6 to 8.
      const uint32_t tiny =
          (ptx::multiply_bf16x2(pairs[i], multipliers) + 0x00200020u) & 0x81C081C0u;
      // Times 65, the magnitude stands right below the sign.
      nibbles[i / 4] = nibbles[i / 4] >> 4 | (tiny * 65u & 0xF000F000u);
      squares[i] = ptx::multiply_bf16x2(pairs[i], pairs[i]);
      products[i] = ptx::multiply_bf16x2(pairs[i], ptx::multiply_bf16x2(tiny, 0x7E807E80u));
    }
    const uint32_t square = sum_over_run(sum_in_pairs<kStrip, Add>(squares));
    const uint32_t product = sum_over_run(
        ptx::multiply_bf16x2(sum_in_pairs<kStrip, Add>(products), pair_of(scales[0], scales[1])));

#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const uint32_t halves = side ? 0x7632 : 0x5410;
      out[side] = {{{__byte_perm(nibbles[0], nibbles[1], halves),
                     __byte_perm(nibbles[2], nibbles[3], halves)}},
                   scales_.stored_scale(scales[side], half_of(square, side), half_of(product, side),
                                        random[side])};
      if (scales_.is_zero(amaxes[side])) out[side] = {};
    }
  }

 private:
  struct Add {
    __device__ uint32_t operator()(uint32_t a, uint32_t b) const { return ptx::add_bf16x2(a, b); }
  };

  static __device__ __forceinline__ uint32_t pair_of(float low, float high) {
    return ptx::to_bf16x2(low, high);
  }

  static __device__ __forceinline__ uint32_t sum_over_run(uint32_t pair) {
#pragma unroll
    for (int distance = 1; distance < kStripsPerRun; distance *= 2) {
      pair = ptx::add_bf16x2(pair, __shfl_xor_sync(kWholeWarp, pair, distance));
    }
    return pair;
  }

  __device__ __forceinline__ void rotate(StripPair& pairs) const {
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      pairs[i] = ptx::multiply_bf16x2(pairs[i], ptx::repeat_half(factors_[i / 2], i % 2));
    }
#pragma unroll
    for (int stage = 0; stage < 7; ++stage) {
      StripPair next;
#pragma unroll
      for (int i = 0; i < kStrip / 2; ++i) {
        uint32_t odd = pairs[2 * i + 1];
        if (stage >= 4) odd = __shfl_xor_sync(kWholeWarp, odd, 1 << stage >> 4);
        next[i] = ptx::add_bf16x2(pairs[2 * i], odd);
        next[i + kStrip / 2] = ptx::subtract_bf16x2(pairs[2 * i], odd);
      }
#pragma unroll
      for (int i = 0; i < kStrip; ++i) pairs[i] = next[i];
    }
  }

  RotatedScales scales_;
  uint32_t factors_[kStrip / 2];  // of two neighbouring elements each
  uint32_t tiny_rest_;
};
#endif

}  // namespace te
