#include "gemm.h"

#include <vector>

#include "formats.h"
#include "refusal.h"

namespace lt_mock {
namespace {

// Returns [outer, k / block]. It walks the 128x4 tiles in memory order, the inverse of the offset
// formula that callers write, so the two are unlikely to share a slip. Every byte is read, which
// lets AddressSanitizer see an allocation that stops short of a whole tile.
std::vector<double> read_block_scales(const Operand& operand) {
  const int64_t rows = operand.outer();
  const int64_t cols = operand.k() / operand.scale.block();
  const auto decode = operand.scale.mode == kVec32Ue8m0 ? decode_ue8m0 : decode_ue4m3;
  const auto* next = static_cast<const uint8_t*>(operand.scale.pointer);
  std::vector<double> scales(rows * cols);
  for (int64_t tile_row = 0; tile_row < rows; tile_row += 128) {
    for (int64_t tile_col = 0; tile_col < cols; tile_col += 4) {
      // A tile is 32 lines of 16 bytes; line i holds rows i, i + 32, i + 64 and i + 96.
      for (int64_t line = 0; line < 32; ++line) {
        for (int64_t row = tile_row + line; row < tile_row + 128; row += 32) {
          for (int64_t col = tile_col; col < tile_col + 4; ++col) {
            const uint8_t code = *next++;
            if (row < rows && col < cols) {
              scales[row * cols + col] = decode(code);
            } else {
              require_valid(code == 0, "scale padding of ", operand.name, " must be zero, but row ",
                            row, ", block ", col, " holds ", int{code});
            }
          }
        }
      }
    }
  }
  return scales;
}

// Returns [outer, spans of 128]. Scales of single vectors are contiguous across the vectors; those
// of squares along k, with that count padded to 4.
std::vector<double> read_128_wide_scales(const Operand& operand) {
  const int64_t spans = (operand.k() + 127) / 128;
  std::vector<double> scales;
  for (int64_t i = 0; i < operand.outer(); ++i) {
    for (int64_t span = 0; span < spans; ++span) {
      const int64_t at = operand.scale.mode == kVec128 ? span * operand.outer() + i
                                                       : i / 128 * ((spans + 3) / 4 * 4) + span;
      scales.push_back(load(kFp32, operand.scale.pointer, at));
    }
  }
  return scales;
}

// Returns [outer, spans]: each scale covers one span of one vector.
std::vector<double> read_scales(const Operand& operand) {
  if (operand.scale.spans_128()) return read_128_wide_scales(operand);
  if (operand.scale.block() != 0) return read_block_scales(operand);
  std::vector<double> scales(operand.outer(), 1.0);
  if (operand.scale.pointer == nullptr) return scales;
  for (int64_t i = 0; i < operand.outer(); ++i) {
    scales[i] = load(kFp32, operand.scale.pointer, operand.scale.mode == kOuterVec ? i : 0);
  }
  return scales;
}

// Returns [outer, k], scales applied.
std::vector<double> decode_operand(const Operand& operand, const void* data) {
  const int64_t k = operand.k();
  const int64_t block = operand.scale.spans_128() ? 128 : operand.scale.block();
  const int64_t span = block != 0 ? block : k;
  const std::vector<double> scales = read_scales(operand);
  std::vector<double> values(operand.outer() * k);
  for (int64_t i = 0; i < operand.outer(); ++i) {
    for (int64_t p = 0; p < k; ++p) {
      const double scale = scales[i * ((k + span - 1) / span) + p / span];
      values[i * k + p] = load(operand.layout.type, data, operand.index(i, p)) * scale;
    }
  }
  return values;
}

// Four sums, because a single one would wait out the latency of every addition.
double dot(const double* x, const double* y, int64_t length) {
  double sums[4] = {};
  int64_t p = 0;
  for (; p + 4 <= length; p += 4) {
    sums[0] += x[p] * y[p];
    sums[1] += x[p + 1] * y[p + 1];
    sums[2] += x[p + 2] * y[p + 2];
    sums[3] += x[p + 3] * y[p + 3];
  }
  for (; p < length; ++p) sums[0] += x[p] * y[p];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

}  // namespace

void multiply(const Problem& problem, const Buffers& buffers) {
  const std::vector<double> a = decode_operand(problem.operand_a(), buffers.a);
  const std::vector<double> b = decode_operand(problem.operand_b(), buffers.b);
  const int64_t k = problem.operand_a().k();
  const double alpha = load(kFp32, buffers.alpha, 0);
  const double beta = load(kFp32, buffers.beta, 0);
  for (int64_t j = 0; j < problem.d.cols; ++j) {
    for (int64_t i = 0; i < problem.d.rows; ++i) {
      double value = alpha * dot(a.data() + i * k, b.data() + j * k, k);
      if (beta != 0) value += beta * load(problem.c.type, buffers.c, j * problem.c.ld + i);
      if (problem.has_bias()) value += load(problem.bias_type(), problem.desc.bias, i);
      store(problem.d.type, buffers.d, j * problem.d.ld + i, value);
    }
  }
}

}  // namespace lt_mock
