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

// Returns the tile at (row0, col0) to quantize: a view of the input, or the prologue's output,
// which is written to `buffer`.
template <class T>
Matrix tile_at(const CastJob& job, int row0, int col0, T (&buffer)[kTile][kTile]) {
  Matrix tile = job.input;
  tile.data = job.input.at<T>(row0, col0);
  tile.rows = std::min<int64_t>(kTile, job.input.rows - row0);
  tile.cols = std::min<int64_t>(kTile, job.input.cols - col0);
  with_prologue<T>(job.prologue, [&](auto tag) {
    using Apply = typename decltype(tag)::type;
    for (int row = 0; row < tile.rows; ++row) {
      for (int col = 0; col < tile.cols; ++col) buffer[row][col] = *tile.at<T>(row, col);
    }
    for (int col = 0; col < tile.cols; col += Apply::kRun) {
      const Apply apply{job.prologue, col0 + col};
      for (int row = 0; row < tile.rows; ++row) {
        apply_to_run(apply, apply.fetch(row0 + row), &buffer[row][col]);
      }
    }
    tile = {buffer, tile.dtype, tile.rows, tile.cols, kTile, 1, true};
  });
  return tile;
}

template <class T>
TE_VECTORIZED void sum_columns(const Matrix& tile, float* parts) {
  float sums[kTile] = {};
  for (int row = 0; row < tile.rows; ++row) {
    for (int col = 0; col < tile.cols; ++col) sums[col] += widen(*tile.at<T>(row, col));
  }
  std::copy_n(sums, tile.cols, parts);
}

template <class T>
TE_VECTORIZED void load_lines(const Matrix& input, int64_t row0, int64_t col0, bool columnwise,
                              Lines& lines) {
  const int rows = static_cast<int>(input.rows), cols = static_cast<int>(input.cols);
  lines.first_line = columnwise ? col0 : row0;
  lines.first_strip = (columnwise ? row0 : col0) / kStrip;
  lines.count = static_cast<int>(round_up(columnwise ? cols : rows, kGemmPadding));
  lines.strip_count = static_cast<int>(round_up(columnwise ? rows : cols, kGemmPadding) / kStrip);
  if (rows % kGemmPadding != 0 || cols % kGemmPadding != 0) {
    memset(lines.strips, 0, lines.count * sizeof(lines.strips[0]));
  }
  for (int row = 0; row < rows; ++row) {
    const T* from = input.at<T>(row, 0);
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

// Calls body(lines, columnwise) for each tile of each copy, from several threads. Fills
// `column_parts` too, unless that is null.
template <class Body>
void for_each_tile(const CastJob& job, bool rowwise, bool columnwise, float* column_parts,
                   const Body& body) {
  const int64_t across = job.tiles_across();
  parallel_for(job.tiles_down() * across, job.input.rows * job.input.cols, [&](int64_t index) {
    const auto row0 = static_cast<int>(index / across * kTile);
    const auto col0 = static_cast<int>(index % across * kTile);
    with_high_precision_type(job.input.dtype, [&](auto zero) {
      using T = decltype(zero);
      T buffer[kTile][kTile];
      const Matrix tile = tile_at(job, row0, col0, buffer);
      if (column_parts) sum_columns<T>(tile, column_parts + row0 / kTile * job.input.cols + col0);
      Lines lines;
      for (const bool by_column : {false, true}) {
        if (!(by_column ? columnwise : rowwise)) continue;
        load_lines<T>(tile, row0, col0, by_column, lines);
        body(lines, by_column);
      }
    });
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

void raise_plain_amax(const CastJob& job) {
  std::mutex mutex;
  for_each_tile(job, true, false, nullptr, [&](Lines& lines, bool) {
    const float found = float_of(tile_amax(lines, false, false));
    const std::lock_guard lock(mutex);
    *job.amax = std::max(*job.amax, found);
  });
}

void find_copy_amax(const CastJob& job) {
  const bool transformed = job.col.present && job.col.hadamard;
  std::mutex mutex;
  uint32_t amax[2] = {};
  for_each_tile(job, job.row.present || !transformed, transformed, nullptr,
                [&](Lines& lines, bool column) {
                  const uint32_t found = tile_amax(lines, column, job.keep_nonfinite);
                  const std::lock_guard lock(mutex);
                  amax[column] = std::max(amax[column], found);
                });
  if (job.row.present) *job.row.amax = float_of(amax[0]);
  if (job.col.present) *job.col.amax = float_of(amax[transformed]);
}

TE_VECTORIZED void find_line_amax(const Lines& lines, float (&amax)[kTile]) {
  std::fill_n(amax, kTile, 0.f);
  for (int line = 0; line < lines.count; ++line) {
    for (int i = 0; i < lines.strip_count; ++i) {
      amax[line] = std::max(amax[line], amax_of(lines.strips[line][i]));
    }
  }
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

// The first pass of a folded cast.
TE_VECTORIZED void store_block_scales(const CastJob& job, bool columnwise, Lines& lines) {
  const Copy copy = job.copy(columnwise);
  apply_block_scales(Mxfp8(job, columnwise), copy, job.square_blocks, lines);
}

void apply_folded_scales(const Copy& copy, Lines& lines) {
  for (int line = 0; line < lines.count; ++line) {
    for (int i = 0; i < lines.strip_count; ++i) {
      const int64_t at = copy.scale_offset(lines.first_line + line, (lines.first_strip + i) / 2);
      scale_strip(lines.strips[line][i], Folded::multiplier(copy.scales[at]));
    }
  }
}

template <class Format, class Multiplier>
void scale_lines(const Format& format, Lines& lines, const Multiplier& multiplier_of) {
  for (int line = 0; line < lines.count; ++line) {
    const float multiplier = multiplier_of(line);
    for (int i = 0; i < lines.strip_count; ++i) format.scale(lines.strips[line][i], multiplier);
  }
}

void apply_fp8_block_scales(const Fp8Blocks& format, const Copy& copy, bool square, Lines& lines) {
  float amax[kTile];
  find_line_amax(lines, amax);
  if (square) std::fill_n(amax, kTile, *std::max_element(amax, amax + kTile));
  scale_lines(format, lines, [&](int line) {
    const float scale = format.scale_for(amax[line]);
    format.store_scale(copy, lines.first_line + line, lines.first_strip / kStripsPerLine, scale);
    return scale;
  });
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
  if constexpr (kIsFolded<Format>) {
    apply_folded_scales(copy, lines);
  } else if constexpr (kHasByteScales<Format>) {
    apply_block_scales(format, copy, job.square_blocks, lines);
  } else if constexpr (Format::kBlock == kTile) {
    apply_fp8_block_scales(format, copy, job.square_blocks, lines);
  } else {
    if (lines.first_line == 0 && lines.first_strip == 0) format.store_scale(copy);
    scale_lines(format, lines, [&](int) { return format.multiplier; });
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
  if (job.is_skipped()) return;
  with_format(job, [&](auto tag) {
    using Format = typename decltype(tag)::type;
    if (job.first_pass) {
      reset_maxima(job, {kNVTEHost, nullptr});
      if (Format::kReduce == Reduce::kCopyAmax) find_copy_amax(job);
      if (Format::kReduce == Reduce::kPlainAmax && job.amax) raise_plain_amax(job);
      if (Format::kReduce == Reduce::kBlockScales) {
        for_each_tile(job, job.row.present, job.col.present, nullptr,
                      [&](Lines& lines, bool column) { store_block_scales(job, column, lines); });
        fold_cast_scales(job, {kNVTEHost, nullptr});
      }
    }
    if (!job.second_pass) return;
    for_each_tile(
        job, job.row.present, job.col.present, job.column_parts,
        [&](Lines& lines, bool columnwise) { quantize_lines<Format>(job, columnwise, lines); });
  });
}

}  // namespace te
