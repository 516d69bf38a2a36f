// NVFP4: 16 E2M1 elements share an E4M3 scale, and the copy stores its amax. The order of the
// operations below is part of the format.
#pragma once

#include "cast/job.h"
#include "formats/e2m1.h"
#include "formats/fp8.h"
#include "formats/hadamard.h"
#include "formats/philox.h"

namespace te {

constexpr float kNvfp4Max = E4M3::kMax * kE2M1Max;

// Returns a strip's amax as float bits. As integers, these order like the magnitudes, with NaN
// highest.
TE_HOST_DEVICE uint32_t nvfp4_strip_amax(Strip& strip, bool transform, bool keep_nonfinite) {
  if (transform) hadamard_unrounded(strip);
  const float amax = keep_nonfinite ? amax_of<true>(strip) : amax_of(strip);
  // Rounding is monotone, so the maximum can be rounded in place of each value.
  return bits_of(transform ? widen(narrow<BF16>(amax)) : amax);
}

template <bool kStochastic>
struct Nvfp4 {
  static constexpr int kBlock = 16;
  static constexpr Reduce kReduce = Reduce::kCopyAmax;

  TE_HOST_DEVICE Nvfp4(const CastJob& job, bool columnwise) : columnwise(columnwise) {
    const Copy& copy = job.copy(columnwise);
    const float amax = copy.present ? *copy.amax : 0.f;
    const bool usable = amax > 0.f && amax <= kFloatMax;
    const float global = usable ? at_most(kNvfp4Max / amax, kFloatMax) : 1.f;
    amax_to_scale = multiply(global, 1.f / kE2M1Max);
    inverse_global = 1.f / global;
    seed = kStochastic ? *job.seed : 0;
  }

  TE_HOST_DEVICE BlockScale block_scale(float amax) const {
    const uint8_t code = encode_fp8<E4M3>(multiply(amax, amax_to_scale));
    return {code, at_most(1.f / multiply(widen(E4M3{code}), inverse_global), kFloatMax)};
  }

  TE_HOST_DEVICE void scale(Strip& strip, float multiplier) const {
    scale_strip(strip, multiplier);
  }

  // The random bytes depend only on the strip's position, so every device draws the same bytes.
  TE_HOST_DEVICE Pack<uint32_t, 2> encode(const Strip& strip, uint32_t line, uint32_t index) const {
    if constexpr (kStochastic) {
      const Pack<uint32_t, 4> random = philox(seed, {{index, line, columnwise, 0}});
      return {{encode_e2m1_stochastic(strip, random.at),
               encode_e2m1_stochastic(strip + 8, random.at + 2)}};
    } else {
      return {{encode_e2m1(strip), encode_e2m1(strip + 8)}};
    }
  }

  float amax_to_scale, inverse_global;
  uint64_t seed;
  uint32_t columnwise;
};

}  // namespace te
