// MXFP8: 32 FP8 elements share a power-of-two scale.
#pragma once

#include "cast/job.h"
#include "formats/e8m0.h"

namespace te {

struct Mxfp8 : Fp8Elements {
  static constexpr int kBlock = 32;
  static constexpr Reduce kReduce = Reduce::kNothing;

  TE_HOST_DEVICE Mxfp8(const CastJob& job, bool /*columnwise*/)
      : Fp8Elements(job), floor(job.floor_scales), keep_nonfinite(job.keep_nonfinite) {}

  // The smallest scale under which nothing clips.
  TE_HOST_DEVICE uint8_t scale_up(float amax) const {
    return encode_e8m0_up(multiply(amax, e5m2 ? 1.f / E5M2::kMax : 1.f / E4M3::kMax));
  }

  // The OCP rule, which clips maxima whose significand is above 1.75.
  TE_HOST_DEVICE uint8_t scale_floor(float amax) const {
    if (bits_of(amax) == kInfinityBits) return kE8M0Max;
    const int top = e5m2 ? E5M2::kMaxExponent : E4M3::kMaxExponent;
    const int code = static_cast<int>(bits_of(amax) >> 23) - top;
    return static_cast<uint8_t>(code > 0 ? code : 0);
  }

  TE_HOST_DEVICE BlockScale block_scale(float amax) const {
    const uint8_t code = floor ? scale_floor(amax) : scale_up(amax);
    // A NaN element stays NaN, but an infinity would saturate. Only a block with an infinity
    // reaches the largest scale, so that scale becomes NaN.
    return {keep_nonfinite && code == kE8M0Max ? kE8M0Nan : code, invert_e8m0(code)};
  }

  bool floor, keep_nonfinite;
};

}  // namespace te
