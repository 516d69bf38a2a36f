// The casts on the host: one task per 128x128 tile, widened to FP32 and laid out line by line.
#include <algorithm>
#include <mutex>

#include "cast/formats.h"
#include "runtime/threads.h"

namespace te {
namespace {

// The lines of one copy within one tile, zero beyond the tensor.
struct Lines {
  // One strip of padding keeps the transposing writes out of a single cache set.
  alignas(64) Strip strips[kTile][kStripsPerLine + 1];
  int64_t first_line, first_strip;
  int count, strip_count;  // those that lie within the tensor padded to 32

  float& at(int line, int i) { return strips[line][i / kStrip][i % kStrip]; }
};

template <class T>
TE_VECTORIZED void load_lines(const Matrix& input, int64_t row0, int64_t col0, bool columnwise,
                              Lines& lines) {
  const int rows = static_cast<int>(std::min<int64_t>(kTile, input.rows - row0));
  const int cols = static_cast<int>(std::min<int64_t>(kTile, input.cols - col0));
  lines.first_line = columnwise ? col0 : row0;
  lines.first_strip = (columnwise ? row0 : col0) / kStrip;
  lines.count = static_cast<int>(round_up(columnwise ? cols : rows, kGemmPadding));
  lines.strip_count = static_cast<int>(round_up(columnwise ? rows : cols, kGemmPadding) / kStrip);
  if (rows % kGemmPadding != 0 || cols % kGemmPadding != 0) {
    memset(lines.strips, 0, lines.count * sizeof(lines.strips[0]));
  }
  for (int row = 0; row < rows; ++row) {
    const T* from = input.at<T>(row0 + row, col0);
    float values[kTile];
    if (input.col_stride == 1) {
      for (int col = 0; col < cols; ++col) values[col] = widen(from[col]);
    } else {
      for (int col = 0; col < cols; ++col) values[col] = widen(from[col * input.col_stride]);
    }
    if (columnwise) {
      for (int col = 0; col < cols; ++col) lines.at(col, row) = values[col];
    } else {
      memcpy(lines.strips[row], values, cols * sizeof(float));
    }
  }
}

// Calls body(lines, columnwise) for each tile of each copy, from several threads.
template <class Body>
void for_each_tile(const CastJob& job, bool rowwise, bool columnwise, const Body& body) {
  const int64_t across = job.tiles_across();
  parallel_for(job.tiles_down() * across, job.input.rows * job.input.cols, [&](int64_t tile) {
    Lines lines;
    for (const bool by_column : {false, true}) {
      if (!(by_column ? columnwise : rowwise)) continue;
      with_wide_type(job.input.dtype, [&](auto zero) {
        load_lines<decltype(zero)>(job.input, tile / across * kTile, tile % across * kTile,
                                   by_column, lines);
      });
      body(lines, by_column);
    }
  });
}

TE_VECTORIZED uint32_t tile_amax(Lines& lines, bool transform, bool keep_nonfinite) {
  uint32_t amax = 0;
  for (int line = 0; line < lines.count; ++line) {
    for (int i = 0; i < lines.strip_count; ++i) {
      amax = std::max(amax, nvfp4_strip_amax(lines.strips[line][i], transform, keep_nonfinite));
    }
  }
  return amax;
}

void find_tensor_amax(const CastJob& job) {
  const bool transformed = job.col.present && job.col.hadamard;
  std::mutex mutex;
  uint32_t amax[2] = {};
  for_each_tile(job, job.row.present || !transformed, transformed, [&](Lines& lines, bool column) {
    const uint32_t found = tile_amax(lines, column, job.keep_nonfinite);
    const std::lock_guard lock(mutex);
    amax[column] = std::max(amax[column], found);
  });
  if (job.row.present) *job.row.amax = float_of(amax[0]);
  if (job.col.present) *job.col.amax = float_of(amax[transformed]);
}

template <class Format>
void find_line_scales(const CastJob& job) {
  std::mutex mutex;
  for_each_tile(job, job.row.present, job.col.present, [&](Lines& lines, bool columnwise) {
    float amax[kTile] = {};
    for (int line = 0; line < lines.count; ++line) {
      for (int i = 0; i < lines.strip_count; ++i) {
        amax[line] = std::max(amax[line], amax_of(lines.strips[line][i]));
      }
    }
    float* scales = job.copy(columnwise).line_scales() + lines.first_line;
    const std::lock_guard lock(mutex);
    for (int line = 0; line < lines.count; ++line) {
      scales[line] = std::max(scales[line], Format::line_scale(amax[line]));
    }
  });
}

using BlockValues = float[kTile][kStripsPerLine];

// Gives each line of a square of `side` lines the largest amax among them.
void share_within_squares(BlockValues& amax, int side) {
  for (int first = 0; first < kTile; first += side) {
    for (int block = 0; block < kTile / side; ++block) {
      float largest = 0.f;
      for (int i = 0; i < side; ++i) largest = std::max(largest, amax[first + i][block]);
      for (int i = 0; i < side; ++i) amax[first + i][block] = largest;
    }
  }
}

// Writes the tile's block scales, padding included, and applies them to the lines.
template <class Format>
void apply_block_scales(const Format& format, const Copy& copy, bool square, Lines& lines) {
  constexpr int kStripsPerBlock = Format::kBlock / kStrip;
  BlockValues amax = {};
  for (int line = 0; line < lines.count; ++line) {
    for (int i = 0; i < lines.strip_count; ++i) {
      if (copy.hadamard) hadamard(lines.strips[line][i]);
      float& block = amax[line][i / kStripsPerBlock];
      block = std::max(block, amax_of(lines.strips[line][i]));
    }
  }
  if (square) share_within_squares(amax, Format::kBlock);

  const int64_t first_block = lines.first_strip / kStripsPerBlock;
  const int64_t blocks = std::min<int64_t>(kTile / Format::kBlock, copy.scale_blocks - first_block);
  for (int line = 0; line < kTile; ++line) {
    const bool real = lines.first_line + line < copy.lines;
    for (int block = 0; block < blocks; ++block) {
      const BlockScale scale = real ? format.block_scale(amax[line][block]) : BlockScale{};
      copy.scales[copy.scale_offset(lines.first_line + line, first_block + block)] = scale.code;
      if (!real || block * kStripsPerBlock >= lines.strip_count) continue;
      for (int i = 0; i < kStripsPerBlock; ++i) {
        scale_strip(lines.strips[line][block * kStripsPerBlock + i], scale.multiplier);
      }
    }
  }
}

void apply_line_scales(const Copy& copy, Lines& lines) {
  for (int line = 0; line < lines.count; ++line) {
    const float multiplier = folded_multiplier(copy.line_scales()[lines.first_line + line]);
    for (int i = 0; i < lines.strip_count; ++i) scale_strip(lines.strips[line][i], multiplier);
  }
}

// Writes a strip of FP8 codes down a column of the stored data.
void store_across(const Copy& copy, int64_t line, int64_t index, const uint32_t* codes) {
  if (line >= copy.lines) return;
  for (int i = 0; i < kStrip && index * kStrip + i < copy.length; ++i) {
    copy.data[(index * kStrip + i) * copy.pitch + line] = codes[i / 4] >> 8 * (i % 4) & 0xFF;
  }
}

template <class Format>
TE_VECTORIZED void quantize_lines(const CastJob& job, bool columnwise, Lines& lines) {
  const Format format(job, columnwise);
  const Copy copy = job.copy(columnwise);  // a local copy, which byte stores cannot alias
  if constexpr (Format::kBlock > 0) {
    apply_block_scales(format, copy, job.square_blocks, lines);
  } else {
    apply_line_scales(copy, lines);
  }
  for (int local = 0; local < lines.count; ++local) {
    const auto line = static_cast<uint32_t>(lines.first_line + local);
    for (int i = 0; i < lines.strip_count; ++i) {
      const auto index = static_cast<uint32_t>(lines.first_strip + i);
      const auto codes = format.encode(lines.strips[local][i], line, index);
      if (sizeof(codes) == kStrip && copy.across) {
        store_across(copy, line, index, codes.at);
      } else {
        store_codes(copy, line, index, codes);
      }
    }
  }
}

}  // namespace

void quantize_on_host(const CastJob& job) {
  reset_maxima(job, {kNVTEHost, nullptr});
  with_format(job, [&](auto tag) {
    using Format = typename decltype(tag)::type;
    if constexpr (Format::kReduce == Reduce::kTensorAmax) find_tensor_amax(job);
    if constexpr (Format::kReduce == Reduce::kLineScales) find_line_scales<Format>(job);
    for_each_tile(job, job.row.present, job.col.present, [&](Lines& lines, bool columnwise) {
      quantize_lines<Format>(job, columnwise, lines);
    });
  });
}

}  // namespace te
