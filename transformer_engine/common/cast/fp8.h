// FP8 with FP32 scales: one for the tensor, or one per 1x128 or 128x128 block. A cast multiplies by
// the scale, and the copy stores its inverse.
#pragma once

#include "cast/job.h"

namespace te {

struct FloatScaled : Fp8Elements {
  TE_HOST_DEVICE explicit FloatScaled(const CastJob& job)
      : Fp8Elements(job), keep_nonfinite(job.keep_nonfinite), rule(job.scale_rule) {}

  TE_HOST_DEVICE float scale_for(float amax) const {
    if (amax < rule.epsilon) amax = rule.epsilon;
    if (!(amax > 0.f && amax <= kFloatMax)) return 1.f;
    const float quotient = largest() / amax, scale = quotient <= kFloatMax ? quotient : rule.cap;
    return rule.power_of_two ? float_of(bits_of(scale) & kInfinityBits) : scale;
  }

  // A delayed scale is fixed before the values are seen, so it cannot report an infinity among
  // them. The element becomes NaN instead: adding value * 0 turns an infinity into NaN and changes
  // nothing else.
  TE_HOST_DEVICE void scale(Strip& strip, float multiplier) const {
    if (!keep_nonfinite) return scale_strip(strip, multiplier);
    TE_UNROLL
    for (float& value : strip) value = value * 0.f + multiply(value, multiplier);
  }

  bool keep_nonfinite;
  ScaleRule rule;
};

struct Fp8PerTensor : FloatScaled {
  static constexpr int kBlock = kPerTensor;
  static constexpr Reduce kReduce = Reduce::kPlainAmax;

  TE_HOST_DEVICE Fp8PerTensor(const CastJob& job, bool /*columnwise*/)
      : FloatScaled(job), multiplier(job.scale ? *job.scale : scale_for(*job.amax)) {}

  TE_HOST_DEVICE void store_scale(const Copy& copy) const {
    if (copy.scales) *copy.float_scales() = 1.f / multiplier;
  }

  float multiplier;
};

struct Fp8Blocks : FloatScaled {
  static constexpr int kBlock = kTile;
  static constexpr Reduce kReduce = Reduce::kNothing;

  TE_HOST_DEVICE Fp8Blocks(const CastJob& job, bool /*columnwise*/) : FloatScaled(job) {}

  // Called for every line of a tile, real or not, so that the padding is written too.
  static TE_HOST_DEVICE void store_scale(const Copy& copy, uint32_t line, uint32_t block,
                                         float scale) {
    float* to = copy.float_scales() + copy.float_scale_offset(line, block);
    if (copy.scaling == kNVTEFP8Block1D) {
      if (line < copy.scale_lines) *to = line < copy.lines ? 1.f / scale : 0.f;
      return;
    }
    // The first line of a 128x128 block writes its scale. In the last block, the next lines write
    // the padding.
    const uint32_t step = line % kTile;
    if (step == 0) *to = 1.f / scale;
    const bool last = (block + 1) * int64_t{kTile} >= copy.length;
    if (step > 0 && last && block + step < copy.scale_blocks) to[step] = 0.f;
  }
};

}  // namespace te
