// Reads runs of a quantized copy in any layout. Whatever lies beyond the copy reads as zero.
#pragma once

#include "formats/e2m1.h"
#include "formats/e8m0.h"
#include "formats/fp8.h"
#include "runtime/tensor.h"

namespace te {

// kBytes (2, 4, 8 or 16) of a line's codes, from a byte offset that is a multiple of kBytes.
template <int kBytes>
TE_HOST_DEVICE Pack<uint32_t, (kBytes + 3) / 4> read_codes(const Copy& copy, uint32_t line,
                                                           uint32_t offset) {
  Pack<uint32_t, (kBytes + 3) / 4> words{};
  if (line >= static_cast<uint32_t>(copy.lines)) return words;
  const auto pitch = static_cast<uint32_t>(copy.pitch);
  // FP4 rows of the plain layout are aligned to 8 bytes only.
  if (copy.vectorized && !copy.across && pitch % kBytes == 0) {
    if (offset >= pitch) return words;
    const uint8_t* from = copy.data + (uint64_t{line} * pitch + offset);
    if constexpr (kBytes == 2) {
      return {{Pack<uint16_t, 1>::load(from).at[0]}};
    } else {
      return words.load(from);
    }
  }
  const int64_t end = copy.across ? copy.length : copy.pitch;
  const int64_t step = copy.across ? copy.pitch : 1;
  const uint8_t* start = copy.data + (copy.across ? line : line * copy.pitch);
  TE_UNROLL
  for (int i = 0; i < kBytes; ++i) {
    if (offset + i < end) words.at[i / 4] |= uint32_t{start[(offset + i) * step]} << 8 * (i % 4);
  }
  return words;
}

// The scale of the block that holds element `first` of a line.
TE_HOST_DEVICE float read_scale(const Copy& copy, uint32_t line, uint32_t first) {
  const uint32_t block_start = first & ~(copy.block_length() - 1u);
  if (line >= static_cast<uint32_t>(copy.lines)) return 0.f;
  if (block_start >= static_cast<uint32_t>(copy.length)) return 0.f;
  if (copy.is_fp4()) return widen(E4M3{copy.scales[copy.scale_offset(line, first / 16)]});
  if (copy.scaling == kNVTEFP8) return 1.f;
  if (copy.is_block_fp8()) {
    return copy.float_scales()[copy.float_scale_offset(line, first / kFp8Block)];
  }
  return decode_e8m0(copy.scales[copy.scale_offset(line, first / 32)]);
}

// N (4, 8 or 16) unscaled elements from element `first`, a multiple of N.
template <int N>
TE_HOST_DEVICE void read_elements(const Copy& copy, uint32_t line, uint32_t first,
                                  float (&values)[N]) {
  if (copy.is_fp4()) {
    const auto words = read_codes<N / 2>(copy, line, first / 2);
    TE_UNROLL
    for (int i = 0; i < N; i += 8) decode_e2m1<(N < 8 ? N : 8)>(words.at[i / 8], values + i);
    return;
  }
  const auto codes = bit_cast<Pack<uint8_t, N>>(read_codes<N>(copy, line, first));
  if (copy.dtype == kNVTEFloat8E4M3) {
    TE_EACH_LANE
    for (int i = 0; i < N; ++i) values[i] = widen(E4M3{codes.at[i]});
  } else {
    TE_EACH_LANE
    for (int i = 0; i < N; ++i) values[i] = widen(E5M2{codes.at[i]});
  }
}

// N elements times `scale`, as a run of Out, which is a high-precision or an FP8 type.
template <class Out, int N>
TE_HOST_DEVICE auto read_scaled(const Copy& copy, uint32_t line, uint32_t first, float scale) {
  float values[N];
  read_elements(copy, line, first, values);
  TE_UNROLL
  for (int i = 0; i < N; ++i) values[i] = multiply(values[i], scale);
  if constexpr (sizeof(Out) == 1) {
    return encode_fp8<Out>(values);
  } else {
    return narrow_words<Out>(values);
  }
}

}  // namespace te
