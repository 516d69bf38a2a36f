// The two passes of a cast under NVTENvfp4Options, one copy at a time. They serve the host, and a
// GPU's blocks of 16x16.
//
// They work from the stored copy back to the input, so that dense and grouped casts differ only in
// their Source, which has:
//   input                      the type, width and strides of the input's matrices
//   line_at(line, columnwise)  the SourceLine of a stored line
//   row_at(row)                the row of its matrix that a SourceLine's row number stands for
#pragma once

#include <atomic>

#include "cast/nvfp4_options.h"
#include "runtime/for_each.h"

namespace te {

// A line's values lie in rows [first_row, first_row + rows) of the matrix at `data`.
struct SourceLine {
  const void* data;
  uint32_t first_row, rows;
  uint32_t number;           // of its row among these, or of its column; it may lie beyond them
  uint32_t amax_index;       // in the copy's amaxes; unless it is row-scaled, the line's group
  uint32_t rows_before = 0;  // of its group
};

// Raises a magnitude that other threads raise too. Magnitudes order as their bits do.
TE_HOST_DEVICE void raise_shared(float* maximum, uint32_t bits) {
#ifdef __CUDA_ARCH__
  // The lanes that have the same target make one atomic operation.
  const unsigned peers = __match_any_sync(__activemask(), reinterpret_cast<uint64_t>(maximum));
  bits = __reduce_max_sync(peers, bits);
  const bool is_first = threadIdx.x == __ffs(peers) - 1;
  if (is_first && bits > bits_of(*maximum)) atomicMax(reinterpret_cast<unsigned*>(maximum), bits);
#else
  auto& shared = *reinterpret_cast<std::atomic<uint32_t>*>(maximum);
  uint32_t seen = shared.load();
  while (bits > seen && !shared.compare_exchange_weak(seen, bits)) {
  }
#endif
}

template <class Source>
struct Nvfp4Pass {
  Source source;
  Copy copy;
  bool columnwise, keep_nonfinite;
  Nvfp4Options options;
  const uint8_t* skip;

  TE_HOST_DEVICE bool is_skipped() const { return skip && *skip; }

  TE_HOST_DEVICE void store(uint32_t line, uint32_t index, const EncodedStrip& encoded) const {
    store_codes(copy, line, index, encoded.codes);
    copy.scales[copy.scale_offset(line, index)] = line < copy.lines ? encoded.scale : 0;
  }

  // Values beyond the matrix read as zero.
  TE_HOST_DEVICE void load(const SourceLine& line, uint32_t index, Strip& strip) const {
    if (source.input.dtype == kNVTEBFloat16) return load_as<BF16>(line, index * kStrip, strip);
    if (source.input.dtype == kNVTEFloat16) return load_as<F16>(line, index * kStrip, strip);
    load_as<float>(line, index * kStrip, strip);
  }

  template <class T>
  TE_HOST_DEVICE void load_as(const SourceLine& line, uint32_t first, Strip& strip) const {
    const Matrix& input = source.input;
    const auto cols = static_cast<uint32_t>(input.cols);
    const auto at = [&](uint32_t row, uint32_t col) {
      return static_cast<const T*>(line.data) +
             (source.row_at(line.first_row + row) * input.row_stride + col * input.col_stride);
    };
    if (!columnwise && input.vectorized && line.number < line.rows && first + kStrip <= cols) {
      return load_run(at(line.number, first), strip);
    }
    TE_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      const uint32_t row = columnwise ? first + i : line.number;
      const uint32_t col = columnwise ? line.number : first + i;
      strip[i] = row < line.rows && col < cols ? widen(*at(row, col)) : 0.f;
    }
  }
};

struct ZeroAmaxes {
  float* amaxes[2];
  int64_t counts[2];
  const uint8_t* skip;

  TE_HOST_DEVICE void operator()(uint32_t columnwise, uint32_t index) const {
    if (index < counts[columnwise] && !(skip && *skip)) amaxes[columnwise][index] = 0.f;
  }
};

// The first pass. A call takes every `stride`th strip of a line.
template <class Source>
struct RaiseAmaxes : Nvfp4Pass<Source> {
  uint32_t stride;

  TE_HOST_DEVICE void operator()(uint32_t stored_line, uint32_t first) const {
    if (this->is_skipped()) return;
    const SourceLine line = this->source.line_at(stored_line, this->columnwise);
    const auto strips = static_cast<uint32_t>(ceil_div(this->copy.length, kStrip));
    uint32_t amax = 0;
    for (uint32_t index = first; index < strips; index += stride) {
      Strip strip;
      this->load(line, index, strip);
      const uint32_t own = nvfp4_strip_amax(strip, this->copy.hadamard, this->keep_nonfinite);
      amax = own > amax ? own : amax;
    }
    amax = this->options.stored_amax(amax, this->source.input);
    if (amax != 0) raise_shared(this->copy.amax + line.amax_index, amax);
  }
};

// The second pass in blocks of 1x16, on the host. A call casts one line.
template <class Source>
struct CastLine : Nvfp4Pass<Source> {
  TE_VECTORIZED void operator()(uint32_t stored_line) const {
    const Copy& copy = this->copy;
    const SourceLine line = this->source.line_at(stored_line, this->columnwise);
    const bool exists = stored_line < copy.lines;
    const Nvfp4Encoder encoder(this->options, exists ? copy.amax[line.amax_index] : 0.f);
    for (uint32_t index = 0; index < copy.scale_blocks; ++index) {
      Strip strip;
      this->load(line, index, strip);
      if (copy.hadamard) hadamard(strip);
      const bool searched = this->options.searched;
      this->store(stored_line, index,
                  searched ? encoder.encode_searched(strip) : encoder.encode_chosen(strip));
    }
  }
};

// The second pass in blocks of 16x16. A call casts one block, and reads its strips again from L1.
template <class Source>
struct CastSquares : Nvfp4Pass<Source> {
  static constexpr int kLines = kStrip;

  TE_HOST_DEVICE void operator()(uint32_t block_line, uint32_t index) const {
    if (this->is_skipped()) return;
    const Copy& copy = this->copy;
    const uint32_t top = block_line * kLines;
    const SourceLine first = this->source.line_at(top, this->columnwise);

    Strip strip;
    const auto load = [&](uint32_t line) {
      SourceLine own = first;
      own.number += line;
      this->load(own, index, strip);
      if (copy.hadamard) hadamard(strip);
    };

    float amax = 0.f;
    for_each_line(kLines, [&](uint32_t line) {
      load(line);
      amax = fmaxf(amax, amax_of(strip));
    });
    const Nvfp4Encoder encoder(this->options, top < copy.lines ? copy.amax[first.amax_index] : 0.f);
    BlockScale scale = encoder.block_scale(amax, false);
    if (this->options.four_over_six) {
      const BlockScale to_four = encoder.block_scale(amax, true);
      const Errors errors = add_by_halving<1>(0, [&](uint32_t line) {
        load(line);
        return Errors{encoder.error_of(strip, scale), encoder.error_of(strip, to_four)};
      });
      if (errors.to_four < errors.to_six) scale = to_four;
    }

    for_each_line(kLines, [&](uint32_t line) {
      load(line);
      this->store(top + line, index, {Nvfp4Encoder::encode(strip, scale), scale.code});
    });
  }

  struct Errors {
    float to_six, to_four;
  };

  template <class Visit>
  static TE_HOST_DEVICE void for_each_line(uint32_t count, const Visit& visit) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (uint32_t line = 0; line < count; ++line) visit(line);
  }

  // Adds the errors of every kStep-th line from `first`: line i to line i + 8, then those sums at
  // distances 4, 2 and 1.
  template <int kStep, class ErrorsOf>
  static TE_HOST_DEVICE Errors add_by_halving(uint32_t first, const ErrorsOf& errors_of) {
    if constexpr (kStep == kLines) {
      return errors_of(first);
    } else {
      Errors total{};
      for_each_line(2, [&](uint32_t half) {
        const Errors part = add_by_halving<2 * kStep>(first + half * kStep, errors_of);
        total = {total.to_six + part.to_six, total.to_four + part.to_four};
      });
      return total;
    }
  }
};

// Runs body(line, strip) such that neighbouring GPU threads read neighbouring columns.
template <class Body>
struct AlongRows {
  Body body;

  TE_HOST_DEVICE void operator()(uint32_t row, uint32_t item) const {
    body(body.columnwise ? item : row, body.columnwise ? row : item);
  }
};

template <class Body>
void for_each_strip(const Queue& queue, int64_t lines, int64_t strips, const Body& body) {
  const bool swap = body.columnwise;
  for_each<2>(queue, swap ? strips : lines, swap ? lines : strips, AlongRows<Body>{body});
}

// Both passes of a rotated cast on the host. A call takes one line.
template <class Source>
struct RotateLines : Nvfp4Pass<Source> {
  const uint64_t* seeds;

  template <class Visit>
  void for_each_run(const SourceLine& line, const Visit& visit) const {
    for (uint32_t first = 0; first < this->copy.scale_blocks; first += kStripsPerRun) {
      Strip strips[kStripsPerRun];
      for (int i = 0; i < kStripsPerRun; ++i) this->load(line, first + i, strips[i]);
      visit(first, strips);
    }
  }

  void raise_amax(uint32_t stored_line) const {
    const SourceLine line = this->source.line_at(stored_line, this->columnwise);
    for_each_run(line, [&](uint32_t, auto& strips) {
      raise_shared(this->copy.amax + line.amax_index, RunEncoder::bound_of(strips));
    });
  }

  TE_VECTORIZED void cast(uint32_t stored_line) const {
    const Copy& copy = this->copy;
    const bool columnwise = this->columnwise;
    const SourceLine line = this->source.line_at(stored_line, columnwise);
    const uint64_t seed = seeds[line.amax_index];
    const RunEncoder encoder(copy.amax[line.amax_index], seed);
    const uint32_t number = line.number + (columnwise ? 0 : line.rows_before);
    const uint32_t strips_before = columnwise ? line.rows_before / kStrip : 0;
    for_each_run(line, [&](uint32_t first, auto& strips) {
      uint32_t random[kStripsPerRun];
      for (int i = 0; i < kStripsPerRun; ++i) {
        const ScaleRoundingBytes bytes(seed, columnwise, number, strips_before + first + i);
        random[i] = bytes.from_line(number) & 0xFFu;
      }
      EncodedStrip encoded[kStripsPerRun];
      encoder.encode(strips, random, encoded);
      for (int i = 0; i < kStripsPerRun; ++i) this->store(stored_line, first + i, encoded[i]);
    });
  }

  void run(const CastJob& job) const {
    const Copy& copy = this->copy;
    if (this->is_skipped()) return;
    const int64_t work = copy.lines * copy.length;
    if (job.first_pass) parallel_for(copy.lines, work, [&](int64_t line) { raise_amax(line); });
    if (job.second_pass) parallel_for(copy.scale_lines, work, [&](int64_t line) { cast(line); });
  }
};

// Zeroes this many amaxes of the rowwise and of the columnwise copy before a first pass.
inline void zero_amaxes(const CastJob& job, int64_t of_row, int64_t of_col, const Queue& queue) {
  const auto count = [&](const Copy& copy, int64_t amaxes) {
    const bool is_wanted = copy.amax && (copy.present || copy.lines * copy.length == 0);
    return job.first_pass && is_wanted ? amaxes : 0;
  };
  const ZeroAmaxes body{
      {job.row.amax, job.col.amax}, {count(job.row, of_row), count(job.col, of_col)}, job.skip};
  for_each(queue, 2, std::max(body.counts[0], body.counts[1]), body);
}

// Whether the kernels of nvfp4_tiles.cuh run a job, and not the passes here.
inline bool takes_tiles(const CastJob& job, const Queue& queue) {
  return !queue.on_host() && !job.square_blocks;
}

template <class Source>
void cast_lines_with_options(const CastJob& job, const Nvfp4Options& options, const Source& source,
                             const Queue& queue) {
  for (const bool columnwise : {false, true}) {
    const Copy& copy = job.copy(columnwise);
    if (!copy.present || copy.lines * copy.length == 0) continue;
    const Nvfp4Pass<Source> pass{source, copy, columnwise, job.keep_nonfinite, options, job.skip};
    if (options.rotated) {
      RotateLines<Source>{pass, job.seed}.run(job);
      continue;
    }
    if (job.first_pass) {
      constexpr int kStripsPerCall = 8;
      const auto stride = static_cast<uint32_t>(ceil_div(copy.length, kStripsPerCall * kStrip));
      for_each_strip(queue, copy.lines, stride, RaiseAmaxes<Source>{pass, stride});
    }
    if (!job.second_pass) continue;
    if (job.square_blocks) {
      for_each_strip(queue, copy.scale_lines / kStrip, copy.scale_blocks,
                     CastSquares<Source>{pass});
    } else if (!pass.is_skipped()) {
      parallel_for(copy.scale_lines, copy.lines * copy.length, CastLine<Source>{pass});
    }
  }
}

}  // namespace te
