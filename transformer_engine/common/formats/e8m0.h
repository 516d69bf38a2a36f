// E8M0, the scale format of MXFP8: byte e stands for 2^(e - 127), and 255 for NaN.
#pragma once

#include "formats/bits.h"

namespace te {

constexpr uint8_t kE8M0Max = 254, kE8M0Nan = 255;
constexpr uint32_t kE8M0SmallestBits = 0x00400000u;  // 2^-127, an FP32 subnormal

TE_HOST_DEVICE float decode_e8m0(uint8_t code) {
  return float_of(code == 0 ? kE8M0SmallestBits : code == kE8M0Nan ? kNanBits : code << 23);
}

// 1 / decode_e8m0(code), for a code that is not NaN.
TE_HOST_DEVICE float invert_e8m0(uint8_t code) {
  return float_of(code == kE8M0Max ? kE8M0SmallestBits : (kE8M0Max - code) << 23);
}

// The smallest code that is not below `value`, saturating. `value` is neither negative nor NaN.
TE_HOST_DEVICE uint8_t encode_e8m0_up(float value) {
#if TE_HAS_FP4_CVT
  return ptx::to_e8m0_up(value);
#else
  const uint32_t bits = bits_of(value);
  const uint32_t code = bits <= kE8M0SmallestBits ? 0 : (bits + 0x007FFFFFu) >> 23;
  return static_cast<uint8_t>(code < kE8M0Max ? code : kE8M0Max);
#endif
}

}  // namespace te
