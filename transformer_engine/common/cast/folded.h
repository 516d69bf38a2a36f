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

template <class E>
struct Folded {
  static constexpr int kBlock = 0;
  static constexpr Reduce kReduce = Reduce::kLineScales;

  TE_HOST_DEVICE Folded(const CastJob&, bool /*columnwise*/) {}

  // Monotone in amax, so a line's scale is the largest of those of its parts.
  static TE_HOST_DEVICE float line_scale(float amax) { return folded_scale(mx_scale_up<E>(amax)); }

  TE_HOST_DEVICE auto encode(const Strip& strip, uint32_t /*line*/, uint32_t /*index*/) const {
    return encode_fp8<E>(strip);
  }
};

}  // namespace te
