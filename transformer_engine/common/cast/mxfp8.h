// MXFP8: 32 FP8 elements share a power-of-two scale.
#pragma once

#include "cast/job.h"
#include "formats/e8m0.h"
#include "formats/fp8.h"

namespace te {

// The smallest scale under which nothing clips.
template <class E>
TE_HOST_DEVICE uint8_t mx_scale_up(float amax) {
  return encode_e8m0_up(multiply(amax, 1.f / E::kMax));
}

// The OCP rule, which clips maxima whose significand is above 1.75.
template <class E>
TE_HOST_DEVICE uint8_t mx_scale_floor(float amax) {
  if (bits_of(amax) == kInfinityBits) return kE8M0Max;
  const int code = static_cast<int>(bits_of(amax) >> 23) - E::kMaxExponent;
  return static_cast<uint8_t>(code > 0 ? code : 0);
}

template <class E>
struct Mxfp8 {
  static constexpr int kBlock = 32;
  static constexpr Reduce kReduce = Reduce::kNothing;

  TE_HOST_DEVICE Mxfp8(const CastJob& job, bool /*columnwise*/)
      : floor(job.floor_scales), keep_nonfinite(job.keep_nonfinite) {}

  TE_HOST_DEVICE BlockScale block_scale(float amax) const {
    const uint8_t code = floor ? mx_scale_floor<E>(amax) : mx_scale_up<E>(amax);
    // A NaN element stays NaN by itself, but an infinity saturates. Only it reaches the top scale.
    return {keep_nonfinite && code == kE8M0Max ? kE8M0Nan : code, invert_e8m0(code)};
  }

  TE_HOST_DEVICE auto encode(const Strip& strip, uint32_t /*line*/, uint32_t /*index*/) const {
    return encode_fp8<E>(strip);
  }

  bool floor, keep_nonfinite;
};

}  // namespace te
