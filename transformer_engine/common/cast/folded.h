// Folded MXFP8: the GEMM layout, with block scales raised so that most blocks of a line share one.
//
// Hopper's FP8 tensor cores take one scale per line. Elements are floating point and scales are
// powers of two, so raising a block's scale changes only values that become subnormal. A block far
// above the rest of its line would flush the rest to zero. Such an outlier block keeps its own
// scale instead, and gemm/outliers.h adds its share to the GEMM's result.
#pragma once

#include "cast/line_scales.h"
#include "cast/mxfp8.h"

namespace te {

// The cast's first pass writes MXFP8's block scales and raises them. The second pass reads them.
struct Folded : Mxfp8 {
  static constexpr Reduce kReduce = Reduce::kBlockScales;

  TE_HOST_DEVICE Folded(const CastJob& job, bool columnwise) : Mxfp8(job, columnwise) {}

  // The factor that scales a block's values before they are encoded, given its stored scale.
  static TE_HOST_DEVICE float multiplier(uint8_t code) {
    return invert_e8m0(code < kE8M0Max ? code : kE8M0Max);
  }
};

template <class Format>
constexpr bool kIsFolded = std::is_same_v<Format, Folded>;

// A line's scale is the largest block scale that is at most 2^kFoldedRange times its anchor. A
// Gaussian block that lies this far under the line's scale changes by about 0.1%.
constexpr uint32_t kFoldedRange = 10;
// The anchor is the lower quartile of the line's block scales, ignoring zero blocks. The minimum
// would not do: gradients and ReLU-like activations have tails of negligible values, and nearly
// every other block would become an outlier.
constexpr uint32_t kAnchorQuantile = 4;
// If a gap of 2^kAnchorGap separates a lower group of blocks from the rest, the anchor is the top
// of that group, since most of the tokens may be padding with massive values. A group within the
// lowest 64th of the blocks is too small to count.
constexpr uint32_t kAnchorGap = 8, kStrayQuantile = 64;

// Returns the anchor of the quad's `which`th line, by walking up its distinct scales from the
// lowest.
TE_HOST_DEVICE uint32_t find_anchor(const LineQuad& quad, int which, uint32_t lowest) {
  uint32_t blocks = 0;
  quad.for_each_code(which, [&](uint32_t code, uint32_t) { blocks += code != 0; });
  blocks = quad.sum(blocks);
  for (uint32_t anchor = lowest, seen = 0;;) {
    uint32_t equal = 0, next = LineQuad::kNoCode;
    quad.for_each_code(which, [&](uint32_t code, uint32_t) {
      equal += code == anchor;
      if (code > anchor && code < next) next = code;
    });
    seen += quad.sum(equal);
    next = quad.smallest(next);
    if (seen > blocks / kAnchorQuantile) return anchor;
    if (seen > blocks / kStrayQuantile && next - anchor >= kAnchorGap) return anchor;
    anchor = next;
  }
}

// The E8M0 code of the scale that the quad's `which`th line shares.
TE_HOST_DEVICE uint32_t choose_line_code(const LineQuad& quad, int which, uint32_t lowest,
                                         uint32_t highest) {
  if (highest > lowest + kFoldedRange) {
    const uint32_t ceiling = find_anchor(quad, which, lowest) + kFoldedRange;
    highest = 0;
    quad.for_each_code(which, [&](uint32_t code, uint32_t) {
      if (code <= ceiling && code > highest) highest = code;
    });
    highest = quad.largest(highest);
  }
  // cuBLASLt may flush a subnormal scale, and the top two codes mark blocks with an infinity.
  return highest < 1 ? 1 : highest < kE8M0Max ? highest : kE8M0Max - 1;
}

// Writes the target's block scales: the source's, each raised to its line's scale. Both have
// swizzled scales, and may be the same copy.
TE_HOST_DEVICE void fold_scales(const LineQuad& source, const Copy& target) {
  const auto [lowest, highest] = source.find_ranges();
  uint32_t line_codes = 0;  // a byte for each line, and zero for padding
  bool has_outliers = false;
  for (int which = 0; which < LineQuad::kLines; ++which) {
    if (source.line(which) >= target.lines) break;
    const uint32_t top = byte_of(highest, which);
    const uint32_t code = choose_line_code(source, which, byte_of(lowest, which), top);
    line_codes |= code << 8 * which;
    has_outliers |= top > code;
  }
  const auto blocks = static_cast<uint32_t>(ceil_div(target.length, Folded::kBlock));
  source.for_each_tile([&](uint32_t tile) {
    const uint32_t left = blocks - tile * kScaleTileBlocks;
    const uint32_t real_blocks = left < kScaleTileBlocks ? (1u << 8 * left) - 1 : 0xFFFFFFFF;
    LineQuad::Words words = has_outliers ? source.load(tile) : LineQuad::Words{};
    TE_UNROLL
    for (int which = 0; which < LineQuad::kLines; ++which) {
      const uint32_t word = words.at[which], line = byte_of(line_codes, which) * 0x00010001;
      const uint32_t even = larger_halves(word & 0x00FF00FF, line);
      const uint32_t odd = larger_halves(word >> 8 & 0x00FF00FF, line);
      words.at[which] = line == 0 ? 0 : (even | odd << 8) & real_blocks;
    }
    words.store(target.scales + source.offset_of(tile));
  });
}

// Folds the scales of a cast's copies in place.
struct FoldCastScales {
  const uint8_t* skip;

  TE_HOST_DEVICE void operator()(const LineQuad& quad, const Copy& copy, int /*side*/) const {
    if (!(skip && *skip)) fold_scales(quad, copy);
  }
};

}  // namespace te
