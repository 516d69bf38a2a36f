// NVFP4's arithmetic under NVTENvfp4Options. The order of the operations is part of the format.
#pragma once

#include <transformer_engine/nvfp4.h>

#include "cast/nvfp4_rotation.h"

namespace te {

struct Nvfp4Options {
  explicit Nvfp4Options(const NVTENvfp4Options& given)
      : four_over_six(given.four_over_six != kNVTEAlwaysSix),
        squared(given.four_over_six == kNVTEFourOverSixMSE),
        row_scaled(given.row_scaled != 0),
        searched(given.searched != 0),
        rotated(given.rotated != 0),
        range(given.e4m3_max == 256 ? 256 * kE2M1Max : kNvfp4Max),
        encoding_range(searched ? range * kSearchGain : range) {
    require(given.four_over_six >= kNVTEAlwaysSix && given.four_over_six <= kNVTEFourOverSixMSE,
            "options.four_over_six ", given.four_over_six, " is not an NVTEFourOverSix");
    require(given.e4m3_max == 0 || given.e4m3_max == 256 || given.e4m3_max == 448,
            "options.e4m3_max is ", given.e4m3_max, "; expected 448, 256 or 0");
    require(!searched || !four_over_six, "options.searched does not go with four_over_six");
    require(!rotated || (!four_over_six && !row_scaled && !searched && range == kNvfp4Max),
            "options.rotated does not go with another option");
  }

  // Checks that a configured job goes with these options.
  void check(const CastJob& job) const {
    require((job.seed != nullptr) == rotated,
            "options.rotated needs config.rng_seed, and no other option goes with it");
    require(!job.square_blocks || !(row_scaled || searched || rotated),
            "config.square_blocks does not go with options.row_scaled, searched or rotated");
    require(!rotated || !job.col.hadamard, "options.rotated does not go with output.hadamard");
  }

  int64_t stored_length(int64_t length) const {
    return rotated ? round_up(length, kRotation) : length;
  }

  // What a first pass stores for an amax, in bits. It stays within the input's type.
  TE_HOST_DEVICE uint32_t stored_amax(uint32_t bits, const Matrix& input) const {
    const float largest = input.dtype == kNVTEFloat16 ? 65504.f : kFloatMax;
    return searched ? round_amax_up(bits, range, largest) : bits;
  }

  bool four_over_six, squared, row_scaled, searched, rotated;
  float range;           // what an amax stands for: the largest scale times the largest element
  float encoding_range;  // what a cast takes the amax to
};

// Scales and encodes the blocks that share one amax.
class Nvfp4Encoder {
 public:
  TE_HOST_DEVICE Nvfp4Encoder(const Nvfp4Options& options, float amax)
      : options_(options), amax_(amax) {
    const bool usable = amax > 0.f && amax <= kFloatMax;
    global_ = usable ? at_most(options.encoding_range / amax, kFloatMax) : 1.f;
    inverse_global_ = 1.f / global_;
  }

  // The scale that takes a block's amax to 6, or to 4.
  TE_HOST_DEVICE BlockScale block_scale(float amax, bool to_four) const {
    const float to_six = options_.four_over_six ? multiply(amax / kE2M1Max, global_)
                                                : multiply(amax, multiply(global_, 1.f / kE2M1Max));
    const uint8_t code = encode_fp8<E4M3>(to_four ? multiply(to_six, 1.5f) : to_six);
    return {code, at_most(1.f / multiply(widen(E4M3{code}), inverse_global_), kFloatMax)};
  }

  // Encodes a 1x16 block, with or without four-over-six.
  TE_HOST_DEVICE EncodedStrip encode_chosen(const Strip& strip) const {
    const float amax = amax_of(strip);
    BlockScale scale = block_scale(amax, false);
    if (options_.four_over_six) {
      const BlockScale to_four = block_scale(amax, true);
      if (error_of(strip, to_four) < error_of(strip, scale)) scale = to_four;
    }
    return {encode(strip, scale), scale.code};
  }

  // If the amax is not finite, it alone carries this to the GEMM, and the bytes are zero.
  TE_HOST_DEVICE EncodedStrip encode_searched(const Strip& strip) const {
    const float amax = amax_of(strip);
    const uint32_t first = scale_code_above(multiply(multiply(amax, global_), 1.f / 7.f));
    const EncodedStrip encoded = encode_with_best_scale(strip, first, global_);
    return amax > 0.f && amax_ <= kFloatMax ? encoded : EncodedStrip{};
  }

  static TE_HOST_DEVICE Pack<uint32_t, 2> encode(const Strip& strip, const BlockScale& scale) {
    Strip scaled;
    TE_UNROLL
    for (int i = 0; i < kStrip; ++i) scaled[i] = multiply(strip[i], scale.multiplier);
    return {{encode_e2m1(scaled), encode_e2m1(scaled + 8)}};
  }

  // The sum, in element order, of a strip's absolute or squared errors under a scale.
  TE_HOST_DEVICE float error_of(const Strip& strip, const BlockScale& scale) const {
    const Pack<uint32_t, 2> codes = encode(strip, scale);
    Strip elements;
    decode_e2m1<8>(codes.at[0], elements);
    decode_e2m1<8>(codes.at[1], elements + 8);
    const float step = widen(E4M3{scale.code});
    float total = 0.f;
    TE_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      const float error = over_range(multiply(multiply(elements[i], step), amax_)) - strip[i];
      total += options_.squared ? multiply(error, error) : fabsf(error);
    }
    return total;
  }

 private:
  // A GPU's division takes a slow path for 0, which most strips hold.
  TE_HOST_DEVICE float over_range(float value) const {
    const float quotient = (value == 0.f ? 1.f : value) / options_.range;
    return multiply(quotient, value == 0.f ? 0.f : 1.f);
  }

  Nvfp4Options options_;
  float amax_, global_, inverse_global_;
};

// The GPU's passes for one matrix in blocks of 1x16.
void cast_tiles_with_options(const CastJob& job, const Nvfp4Options& options, const Queue& queue);

}  // namespace te
