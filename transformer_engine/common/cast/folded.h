// MXFP8 with each line's largest block scale applied to the whole line. The elements are floating
// point and the scales powers of two, so the values are MXFP8's except below 2^-14.8 of the line's
// maximum (E4M3). Hopper's FP8 tensor cores take this form.
#pragma once

#include "cast/mxfp8.h"

namespace te {

// The scale of a line from its largest E8M0 code. It is normal, since cuBLASLt may flush
// subnormals, and infinite for a code that only non-finite input produces.
TE_HOST_DEVICE float folded_scale(uint8_t code) {
  return float_of(code >= kE8M0Max ? kInfinityBits : (code > 0 ? code : 1u) << 23);
}

TE_HOST_DEVICE float folded_multiplier(float scale) {
  const uint32_t code = bits_of(scale) >> 23;
  return invert_e8m0(static_cast<uint8_t>(code < kE8M0Max ? code : kE8M0Max));
}

struct Folded : Mxfp8 {
  static constexpr int kBlock = kPerLine;
  static constexpr Reduce kReduce = Reduce::kLineScales;

  TE_HOST_DEVICE Folded(const CastJob& job, bool columnwise) : Mxfp8(job, columnwise) {}

  // Monotone in amax, so a line's scale is the largest of those of its parts.
  TE_HOST_DEVICE float line_scale(float amax) const { return folded_scale(scale_up(amax)); }
};

}  // namespace te
